import itertools
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path
from typing import get_args

import pytest

from chatui.app import formatting
from chatui.app.cli import main
from chatui.app.importing.files import LIMIT_BYTES
from chatui.app.markdown import code_blocks
from chatui.app.store import Store
from chatui.app.store.records import Ending
from support.app_driver import saved_chat, stored_chats

SAMPLES = Path(__file__).parent / "samples"
HOSTILE = (
    '<script>alert(1)</script> <img src=x onerror="alert(1)"> </title></div>\n\n'
    '[link](javascript:alert(1)) ![picture](https://example.com/a.png)\n\n```"><script>\n</code><script>x</script>\n```'
)


@pytest.fixture
def chatui(capfd):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        out, err = capfd.readouterr()
        assert ended.value.code == status, err
        return err if status else out

    return run


def test_a_version_1_store_opens_with_all_that_it_holds(chatui_home, chatui):
    (chatui_home / "data").mkdir(parents=True)
    shutil.copy(SAMPLES / "chats-v1.db", chatui_home / "data" / "chats.db")
    expected = json.loads((SAMPLES / "export-v1.json").read_text())
    assert [row["id"] for row in json.loads(chatui("chats", "--json", "--search", "cafe"))] == [expected["id"]]
    assert json.loads(chatui("export", expected["id"], "--format", "json")) == expected | {"version": 2}
    with Store.open() as store:
        assert store.preferences.last_model == "sample/model"
        assert store.preferences.settings("sample/model")["top_k"] == 5
        assert store.preferences.presets()["brief"]["system"] == "Be brief."
        assert store.draft(expected["id"]).text == "unsent"


def test_a_version_1_export_imports_without_loss(chatui):
    expected = json.loads((SAMPLES / "export-v1.json").read_text()) | {"version": 2}
    assert len(expected["tree"]) > len(expected["messages"])
    assert expected["tokens"]
    first, second = (chatui("import", SAMPLES / "export-v1.json").strip() for _ in range(2))
    assert json.loads(chatui("export", first, "--format", "json")) == expected
    assert first == second and len(stored_chats()) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_plain_list_imports(tmp_path, chatui, encoding, wrapped):
    messages = [
        {"role": "system", "content": "Be brief"},
        {"Role": " User", "content": [{"type": "text", "text": "é"}]},
        {"role": "assistant", "content": "猫", "reasoning_content": "hm"},
    ]
    path = tmp_path / "chat.json"
    path.write_text(json.dumps({"messages": messages} if wrapped else messages, ensure_ascii=False), encoding=encoding)
    chatui("import", path)
    (chat,) = stored_chats()
    assert chat.system == "Be brief"
    assert [(one.role, one.content, one.reasoning) for one in chat.branch()] == [
        ("user", "é", ""),
        ("assistant", "猫", "hm"),
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda export: "[1, 2", "not valid JSON"),
        (lambda export: "[" * 100_000, "not valid JSON"),
        (lambda export: "\0" * 100, "binary"),
        (lambda export: [], "no messages"),
        (lambda export: [{"role": "tool", "content": ""}], "'tool'"),
        (lambda export: [{"role": "user", "content": 5}], "$[0].content"),
        (lambda export: export | {"version": 3}, "version 3"),
        (lambda export: export | {"tree": export["tree"][::-1]}, "before its parent"),
        (lambda export: export | {"current": "gone"}, "not in the tree"),
        (lambda export: export | {"updated": 1e300}, "$.updated"),
    ],
)
def test_a_bad_import_names_the_file_and_the_cause(tmp_path, chatui, change, cause):
    document = change(json.loads((SAMPLES / "export-v1.json").read_text()))
    path = tmp_path / "bad.json"
    path.write_text(document if isinstance(document, str) else json.dumps(document))
    message = chatui("import", path, status=1)
    assert str(path) in message
    assert cause in message
    assert stored_chats() == []


def test_an_oversized_import_is_refused_unread(tmp_path, chatui):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(LIMIT_BYTES + 1)
    assert "too large" in chatui("import", tmp_path / "huge.json", status=1)


def test_case_29_export_expands_the_home_folder_and_never_overwrites_unasked(tmp_path, monkeypatch, chatui):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    chat = saved_chat("question", "answer")
    target = tmp_path / "my chats" / "a.md"
    chatui("export", chat.id, "-o", "~/my chats/a.md")
    assert target.read_text() == "# question\n\n## You\n\nquestion\n\n## Assistant\n\nanswer\n"
    assert not (tmp_path / "~").exists()
    target.write_text("mine")
    assert "--force" in chatui("export", chat.id, "-o", target, status=1)
    assert target.read_text() == "mine"
    chatui("export", chat.id, "-o", target, "--force")
    assert "answer" in target.read_text()
    assert "chatui chats" in chatui("export", "nope", status=1)


def test_a_code_block_that_was_cut_does_not_swallow_the_rest(chatui):
    chat = saved_chat("a", "```py\nx = 1", "b", "c")
    assert code_blocks(chatui("export", chat.id)) == [("py", "x = 1")]


def test_the_html_page_holds_text_as_text_and_loads_nothing(chatui):
    chat = saved_chat(HOSTILE, HOSTILE, system=HOSTILE)
    tags, attributes, data = set(), [], []

    class Page(HTMLParser):
        def handle_starttag(self, tag, pairs):
            tags.add(tag)
            attributes.extend(pairs)

        def handle_data(self, text):
            data.append(text)

    Page().feed(chatui("export", chat.id, "--format", "html"))
    assert not tags & {"script", "img", "link", "iframe"}
    assert [value for name, value in attributes if name in ("href", "src") or name.startswith("on")] == [
        "https://example.com/a.png"
    ]
    assert data.count(HOSTILE) == 2
    assert "</code><script>x</script>\n" in data


def test_the_shell_lists_every_chat_that_matches(chatui):
    old, by_system = saved_chat("old", "python once"), saved_chat("other", system="You teach Python.")
    new = saved_chat("new", *["python again"] * 1060)
    saved_chat("unrelated")
    found = json.loads(chatui("chats", "--search", "python", "--json"))
    assert [row["id"] for row in found] == [new.id, by_system.id, old.id]


def test_every_ending_has_its_words():
    assert set(formatting.ENDINGS) == set(get_args(Ending))


def test_a_plain_list_brings_its_calls_and_results(tmp_path, chatui):
    call = {"id": "t", "type": "function", "function": {"name": "tides", "arguments": '{"port": "Brest"}'}}
    messages = [
        {"role": "user", "content": "High tide?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "14:20", "tool_call_id": "t"},
        {"role": "assistant", "content": "At 14:20."},
    ]
    (tmp_path / "list.json").write_text(json.dumps(messages))
    chat_id = chatui("import", tmp_path / "list.json").strip()
    assert json.loads(chatui("export", chat_id, "--format", "json"))["messages"] == messages


def test_the_version_2_samples_open_whole(chatui_home, chatui):
    (chatui_home / "data").mkdir(parents=True)
    shutil.copy(SAMPLES / "chats-v2.db", chatui_home / "data" / "chats.db")
    expected = json.loads((SAMPLES / "export-v2.json").read_text())
    assert any(one.get("tool_calls") for one in expected["tree"]) and expected["tree"][0]["attachments"][0]["picture"]
    assert json.loads(chatui("export", expected["id"], "--format", "json")) == expected
    chatui("delete", expected["id"], "--yes")
    copy = chatui("import", SAMPLES / "export-v2.json").strip()
    assert json.loads(chatui("export", copy, "--format", "json")) == expected


KILLED_UPGRADE = """
import itertools, os, sqlite3, sys
from chatui.app.store import Store

connect, statements = sqlite3.connect, itertools.count()

def traced(*arguments, **keywords):
    connection = connect(*arguments, **keywords)
    connection.set_trace_callback(lambda _: next(statements) == int(sys.argv[1]) and os.kill(os.getpid(), 9))
    return connection

sqlite3.connect = traced
Store.open().preferences.last_model
"""


def test_a_kill_before_any_statement_of_the_upgrade_loses_nothing(chatui_home, chatui):
    path, versions = chatui_home / "data" / "chats.db", set()
    expected = json.loads((SAMPLES / "export-v1.json").read_text()) | {"version": 2}
    for statement in itertools.count():
        shutil.rmtree(path.parent, ignore_errors=True)
        path.parent.mkdir(parents=True)
        shutil.copy(SAMPLES / "chats-v1.db", path)
        if subprocess.run([sys.executable, "-P", "-c", KILLED_UPGRADE, str(statement)]).returncode != -9:
            break
        with closing(sqlite3.connect(path)) as connection:
            versions.update(connection.execute("PRAGMA user_version").fetchone())
        assert json.loads(chatui("export", expected["id"], "--format", "json")) == expected
    assert versions == {1, 2}
