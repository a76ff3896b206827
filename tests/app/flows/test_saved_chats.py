import json
import os

import numpy as np
import pytest

from chatui.app.store import Store
from chatui.app.store.records import ChatMessage
from chatui.engines.generation.saved_states import states_folder
from chatui.engines.worker import load_model
from support.app_driver import chat_app, saved_chat, stored_chats
from support.scripted import ResumableEngine, scripted_model


async def test_search_jumps_to_the_message_even_in_another_branch():
    chat = saved_chat("start", "filler\n\n" * 40 + "Le café est 美味しい\n\n" + "more\n\n" * 40, "x", "y")
    chat.add(ChatMessage(role="user", content="another branch"))
    with Store.open() as store:
        store.save(chat, chat.branch())
    saved_chat("unrelated", "text")
    async with chat_app() as app:
        await app.press("ctrl+f", *"CAFE 美味")
        assert "Le café est" in app.text
        assert "unrelated" not in app.text
        await app.press("enter")
        assert app.contents[0] == "start"
        assert "▌ Le café est" in app.text


async def test_chats_are_renamed_and_deleted_from_the_list():
    saved_chat("older", "a")
    async with chat_app("ok") as app:
        await app.say("open one")
        await app.press("ctrl+o", "down", "ctrl+r", *"renamed", "enter")
        assert "❯ renamed" in app.text
        await app.press("up", "ctrl+d", "n")
        assert len(stored_chats()) == 2
        await app.press("ctrl+d", "y", "escape")
        assert app.contents == []
    assert [chat.title for chat in stored_chats()] == ["renamed"]


@pytest.mark.parametrize("is_open", [True, False])
async def test_a_deleted_chat_leaves_no_saved_state_of_any_model(is_open):
    def load(name, options, monitor):
        engine = ResumableEngine("ok")
        engine.state_key = name
        return scripted_model(name=name, engine=engine, states_folder=states_folder(None))

    async with chat_app(loader=load) as app:
        await app.say("k" * 100)
        await app.press("ctrl+n")
        await app.say("s" * 100)
        await app.say("/model other")
        await app.say("more")
        await app.press(*["ctrl+n"] * (not is_open), "ctrl+o", "ctrl+d", "y")
    (path,) = states_folder(None).iterdir()
    with np.load(path) as state:
        assert state["token_ids"].tolist().count(ord("k")) >= 100


async def test_export_takes_its_name_from_the_title_and_asks_before_it_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with chat_app("the reply") as app:
        await app.say("../../etc: <a> title")
        await app.press("ctrl+x", "enter")
        exported = tmp_path / "etc-a-title.md"
        assert "the reply" in exported.read_text()
        exported.write_text("mine")
        await app.press("ctrl+x", "enter")
        assert "exists" in app.text
        assert exported.read_text() == "mine"
        await app.press("enter")
        assert "the reply" in exported.read_text()
        await app.press("ctrl+x", "tab", "tab", "enter")
        assert json.loads((tmp_path / "etc-a-title.json").read_text())["messages"][1]["content"] == "the reply"
        await app.press("ctrl+n")
        await app.say("/import etc-a-title.json")
        assert app.contents[1] == "the reply" and "1 was here already" in app.words
    assert len(stored_chats()) == 1


async def test_a_full_disk_gives_a_notice_and_the_chat_is_exported_and_saved_later(tmp_path):
    async with chat_app("ok", context=60_000, size=(200, 24)) as app:
        connection = app.session.store._database.connection
        connection.execute("PRAGMA max_page_count = 1")
        await app.paste("word " * 4000)
        await app.say("")
        assert "is full" in app.words
        assert "not saved" in app.lines[0]
        assert app.contents[1] == "ok"
        await app.send(f"/export {tmp_path}/out.json")
        await app.press("enter")
        assert len(json.loads((tmp_path / "out.json").read_text())["tree"]) == 2
        connection.execute("PRAGMA max_page_count = 1000000")
        await app.say("again")
        assert "not saved" not in app.text
    assert len(stored_chats()[0].branch()) == 4


@pytest.mark.parametrize("keys", [["ctrl+q"], ["ctrl+c", "ctrl+c"]])
async def test_a_chat_that_is_only_in_memory_stays_marked_and_quitting_warns_first(chatui_home, monkeypatch, keys):
    chatui_home.mkdir()
    (chatui_home / "data").write_text("a file is in the way")
    async with chat_app("ok") as app:
        exits = []
        await app.say("hello")
        assert "not saved" in app.lines[0]
        with monkeypatch.context() as patch:
            patch.setattr(app.app, "exit", lambda: exits.append(True))
            await app.press(*keys)
            await app.see("quit again to lose it")
            assert not exits
            await app.press(keys[0])
            assert exits


async def test_a_deleted_chat_is_no_longer_at_risk(chatui_home):
    chatui_home.mkdir()
    (chatui_home / "data").write_text("a file is in the way")
    async with chat_app("ok") as app:
        await app.say("hello")
        assert app.session.store.backlog.subjects == ["a chat"]
        await app.press("ctrl+o", "ctrl+d", "y")
        assert app.session.store.backlog.subjects == []


async def test_case_24_a_zeroed_store_is_reported_and_kept_and_the_app_starts(chatui_home):
    saved_chat("lost", "reply")
    path = chatui_home / "data" / "chats.db"
    zeros = bytes(path.stat().st_size)
    path.write_bytes(zeros)
    async with chat_app("ok") as app:
        assert "The saved chats were damaged" in app.words
        await app.say("new")
    assert [aside.read_bytes() for aside in path.parent.glob("*.damaged-*")] == [zeros]
    assert len(stored_chats()) == 1


async def test_case_24_one_damaged_chat_does_not_keep_the_others_from_opening():
    saved_chat("sound", "reply")
    damaged = saved_chat("damaged", "reply")
    with Store.open() as store:
        store._database.connection.execute("UPDATE messages SET record = zeroblob(50) WHERE chat = ?", (damaged.id,))
    async with chat_app() as app:
        await app.press("ctrl+o", "enter")
        assert "Something is missing in 1 of them" in app.words
        await app.press("ctrl+o", *"reply", "enter")
        assert app.contents == ["sound", "reply"]
        await app.press("escape", "up")
        assert app.draft == "sound"


@pytest.mark.parametrize("over_ssh", [False, True])
async def test_code_is_copied_by_a_program_or_over_ssh_by_the_terminal(tmp_path, monkeypatch, over_ssh):
    program = tmp_path / "pbcopy"
    program.write_text(f"#!/bin/sh\ncat > '{tmp_path}/copied'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    if not over_ssh:
        monkeypatch.delenv("SSH_CONNECTION")
    async with chat_app("```sh\nls\n```\n1. then\n   ```py\n   é = 1\n   ```") as app:

        def copied():
            return app.app.clipboard if over_ssh else (tmp_path / "copied").read_text()

        await app.say("go")
        await app.press("tab", "b", "enter")
        assert copied() == "ls"
        x, y = app.find("copy")[0], app.find("é = 1")[1] - 1
        await app.pilot.click(offset=(x, y))
        await app.post()
        assert copied() == "é = 1"
        assert (tmp_path / "copied").exists() != over_ssh


async def test_a_reopened_chat_is_read_from_its_saved_state_before_the_next_message(smollm_folder, monkeypatch):
    flags = {"temperature": 0.0, "max_tokens": 4, "context": 512}
    async with chat_app(model=str(smollm_folder), loader=load_model, flags=flags) as app:
        await app.paste("Remember these numbers: " + " ".join(map(str, range(50))))
        await app.say("")
        first = app.last
    async with chat_app(model=str(smollm_folder), loader=load_model, flags=flags) as app:

        def held():
            return max(len(sequence.ids) for sequence in tuple(app.engine.cache._sequences))

        await app.press("ctrl+o", "enter")
        await app.until(lambda: held() >= first.generation.prompt_tokens)
        fed, step = [], app.engine.step
        monkeypatch.setattr(app.engine, "step", lambda feeds: fed.extend(feeds[0].ids) or step(feeds))
        await app.say("/retry")
        assert app.last.content == first.content
        assert 0 < len(fed) < 20 < first.generation.prompt_tokens
