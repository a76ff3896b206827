"""Documents, folders and pictures in a message, in the app and in `chatui run`."""

import io
import json
import sys
import zipfile
from pathlib import Path

import docx
import pytest

from chatui.app.attachments import mentions
from chatui.app.attachments.paths import dropped_mentions, path_completions
from chatui.app.cli import main
from chatui.app.session.attachments import prepare
from chatui.app.store import Store
from chatui.app.transcripts import files
from chatui.engines import ChatuiError, loader
from support.app_driver import chat_app, prompt_of, stored_chats
from support.mock_server import MockServer
from support.model_files import write_files
from support.pictures import pdf_bytes, picture_bytes
from support.scripted import scripted_model

LONG = "".join(
    f"Line {number} is about {'the walruses' if number == 700 else 'nothing'}.\n" for number in range(1, 901)
)
ENCRYPTED = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>/ID[<00><00>]"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def attached(text):
    return {one.name: one.text for one in prepare(text).attachments}


def test_pdf_and_docx_come_as_text_with_their_tables():
    Path("a.pdf").write_bytes(pdf_bytes([["River", "km"], ["Nile", "6650"]], []))
    document = docx.Document()
    document.add_heading("Rivers", 2)
    table = document.add_table(2, 2)
    for cell, text in zip(
        (cell for row in table.rows for cell in row.cells), ("River", "km", "Po|é", "652"), strict=True
    ):
        cell.text = text
    document.add_paragraph("The end.")
    document.save("b.DOCX")
    assert attached("@a.pdf and @b.DOCX.") == {
        "a.pdf": "[Page 1]\nRiver km\nNile 6650\n\n[Page 2]\n(This page has no text. It may be a scan.)",
        "b.DOCX": "## Rivers\n\n| River | km |\n| --- | --- |\n| Po\\|é | 652 |\n\nThe end.",
    }


def zip_bomb():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("word/document.xml", bytes(201_000_000))
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("scan.pdf", lambda: picture_bytes(kind="PDF"), "probably a scan"),
        ("locked.pdf", lambda: pdf_bytes([["a"]], trailer=ENCRYPTED), "locked with a password"),
        ("bad.pdf", lambda: b"%PDF-1.4 nonsense", "damaged"),
        ("bad.docx", lambda: b"nonsense", "damaged"),
        ("locked.docx", lambda: b"\xd0\xcf\x11\xe0" + bytes(99), "locked with a password"),
        ("bomb.docx", zip_bomb, "unpacks to more than 200 MB"),
        ("bad.png", lambda: b"nonsense", "not a PNG"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(name, make, cause):
    Path(name).write_bytes(make())
    with pytest.raises(ChatuiError, match=f"{name} .*{cause}"):
        prepare(f"@{name}")


@pytest.fixture
def project(folder):
    names = "src/a.py src/deep/parser.py src/deep/keep.log src/b.log src/build/c.py src/.env top.py".split()  # noqa: SIM905
    ignores = {".git/HEAD": b"", ".gitignore": b"*.log\nbuild/\n!\n", "src/deep/.gitignore": b"!keep.log"}
    write_files(folder, dict.fromkeys(names, b"1\n2\n3\n") | ignores | {"src/blob": b"\0", "my notes.txt": b"a\nb"})
    (folder / "src" / "outside").symlink_to(folder.parent)


@pytest.mark.usefixtures("project")
def test_folders_globs_and_line_ranges(monkeypatch):
    assert list(attached("@src")) == list(attached("@src/,")) == ["src/a.py", "src/deep/keep.log", "src/deep/parser.py"]
    assert prepare("@src").notices == ("Left out of src, as too large or not text: 1 file (blob).",)
    assert list(attached("@*.py")) == ["top.py"]
    assert list(attached("@src/**/*.py? @src/a.py")) == ["src/a.py", "src/deep/parser.py"]
    assert list(attached("```\n@src\n@* a comment *@ @top.py\n```")) == ["top.py"]
    assert list(attached("@src/b.log")) == ["src/b.log"]
    ranges = attached('@top.py:2-3 @top.py:2 @top.py:2- @top.py#L1-L2 @top.py:3-99, @"my notes.txt":2')
    assert list(ranges.values()) == ["2\n3", "2", "2\n3", "1\n2", "3", "b"]
    with pytest.raises(ChatuiError, match="the file has 3 lines"):
        prepare("@top.py:4-5")
    monkeypatch.setattr(mentions, "MAX_FILES", 2)
    with pytest.raises(ChatuiError, match="too many files"):
        prepare("@src")


@pytest.mark.usefixtures("project")
def test_completion_is_fuzzy_over_the_folder():
    assert path_completions("see @prsr") == (5, ["@src/deep/parser.py "])
    assert path_completions("@sr")[1][0] == "@src/" and path_completions("@c.p")[1][0] == "@src/a.py "
    assert not any("build" in path for path in path_completions("@c.p")[1])


async def test_a_dropped_file_becomes_a_mention_in_each_form(folder):
    path, other = folder / "it's (1) é.txt", folder / "b.txt"
    path.write_text("a")
    other.write_text("b")
    escaped = "".join("\\" * (letter in " '()") + letter for letter in str(path))
    quoted = "'" + str(path).replace("'", "'\\''") + "' "
    for form in (str(path), escaped + " ", quoted, f'"{path}"', path.as_uri() + "\r\n"):
        assert dropped_mentions(form) == f'@"{path}" '
    for form in (f"{escaped} {other}", f"{path}\n{other}", f"{path.as_uri()}\r\n{other.as_uri()}"):
        assert dropped_mentions(form) == f'@"{path}" @{other} '
    assert not any(map(dropped_mentions, ["/", "b.txt", f"see {other}", f"{other}x", ""]))
    async with chat_app("ok") as app:
        await app.type("read")
        await app.paste(quoted)
        await app.say("")
        assert app.session.chat.branch()[0].attachments[0].text == "a"


async def test_a_mention_that_attaches_nothing_is_pointed_out():
    assert prepare("@ann, a@b.org @f(a/b)\n```\n@pytest.mark\n```").missing == ()
    async with chat_app("ok") as app:
        await app.send("read @notes.md.")
        assert "Nothing is attached for @notes.md" in app.words
        await app.press("escape")
        assert (app.draft, app.contents) == ("read @notes.md.", [])
        await app.press("enter", "enter")
        await app.idle()
        assert app.contents == ["read @notes.md.", "ok"]


async def test_a_resent_message_offers_the_changed_file(folder, monkeypatch):
    Path("a.txt").write_text("plum")
    async with chat_app("ok") as app:
        await app.say("read @a.txt ")
        await app.press("ctrl+r")
        await app.idle()
        (folder / "a.txt").write_text("pear")
        monkeypatch.chdir(folder.parent)
        for key, text in (("o", "plum"), ("n", "pear")):
            await app.press("ctrl+r")
            assert "changes to a.txt" in app.words
            await app.press(key)
            await app.idle()
            assert text in prompt_of(app.engine)
        (folder / "a.txt").write_text("fig")
        await app.send("/edit")
        await app.send("again")
        await app.press("n")
        await app.idle()
        assert "fig" in prompt_of(app.engine) and (app.draft, app.contents[0]) == ("", "read @a.txt again")


@pytest.mark.parametrize(
    ("key", "has", "lacks", "shown"),
    [
        ("s", "Line 1 is", "Line 700 ", "the start, up to line"),
        ("p", "Line 700 is", "Line 1 is", "1 passage of its 900 lines"),
        ("c", "Line 900 is", "[Lines", "900 lines"),
    ],
)
async def test_text_that_is_too_long_is_never_cut_silently(key, has, lacks, shown):
    def load(name, options, monitor):
        model = scripted_model("ok", name=name, context=options.context or 4096)
        model.longest_context = 32768
        return model

    Path("long.txt").write_text(LONG)
    async with chat_app(loader=load, size=(100, 30)) as app:
        await app.send("walrus? @long.txt ")
        assert "Too long for the context" in app.words and app.contents == []
        await app.press(key)
        await app.idle()
        assert has in prompt_of(app.engine) and lacks not in prompt_of(app.engine) and shown in app.words
        await app.press("ctrl+r")
        assert app.app.screen is app.screen  # An excerpt does not count as a change.


def test_run_attaches_takes_excerpts_and_keeps_to_a_schema(monkeypatch, capfd):
    def run(*flags, script="ok"):
        run.model = scripted_model(script)
        monkeypatch.setattr(loader, "load", lambda *_: run.model)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
        with pytest.raises(SystemExit) as exited:
            main(["run", "m", "-p", "walrus? @long.txt", *flags])
        return exited.value.code, *capfd.readouterr()

    Path("long.txt").write_text(LONG)
    assert run()[0] == 0 and "Line" not in prompt_of(run.model.engine)
    status, _, err = run("--attach", "long.txt")
    assert status == 1 and "--excerpt start or --excerpt passages" in err
    status, _, err = run("--attach", "long.txt", "--excerpt", "passages", "--save")
    assert status == 0 and "the model gets 1 passage" in err and "Line 700" in prompt_of(run.model.engine)
    assert "Line 700" in stored_chats()[0].branch()[0].attachments[0].text
    assert "names no file" in run("--attach", "gone.txt")[2]
    Path("schema.json").write_text('{"const": [1, true]}', encoding="utf-16")
    assert run("--schema", "schema.json")[1] == "[1, true]\n" and run("--regex", "no")[1] == "no\n"
    assert "long.txt is not valid JSON" in run("--schema", "long.txt")[2]


async def test_the_panel_takes_a_schema():
    async with chat_app("no") as app:
        await app.say('/set schema {"const": "yes"}')
        await app.say("hi")
        assert app.last.content == '"yes"'


async def test_a_model_that_cannot_see_says_so_before_sending():
    Path("a.png").write_bytes(picture_bytes())
    async with chat_app("ok") as app:
        await app.type("look @a.png ")
        await app.see("cannot see pictures")
        await app.press("enter")
        assert (app.draft, app.contents) == ("look @a.png ", [])


async def test_a_picture_is_previewed_sent_to_a_server_saved_and_exported(tmp_path):
    Path("a.webp").write_bytes(picture_bytes(kind="WEBP"))
    with MockServer() as server:
        async with chat_app(model=f"{server.url}#org/big", loader=loader.load) as app:
            await app.say("look @a.webp ")
            assert "+ a.webp  120 × 80" in app.text and "▀" * 24 in app.text
    picture, text = server.bodies[0]["messages"][0]["content"]
    (chat,) = stored_chats()
    (saved,) = chat.branch()[0].attachments
    assert (picture["image_url"]["url"], text["text"]) == (f"data:image/png;base64,{saved.picture}", "look @a.webp ")
    with Store.open() as store:
        assert f'<img src="{picture["image_url"]["url"]}"' in files.transcript(store, chat, "html")
        assert (
            json.loads(files.transcript(store, chat, "json"))["tree"][0]["attachments"][0]["picture"] == saved.picture
        )
