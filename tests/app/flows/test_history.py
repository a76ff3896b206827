"""Titles, pins, summaries and imports, and what a chat keeps as its own."""

import json
import threading
import time

import pytest

from chatui.app.importing.importer import import_chats
from chatui.app.session import importing
from chatui.app.store import Store
from support.app_driver import chat_app, prompt_of, saved_chat, stored_chats

DAY = 86400
TITLED = {"flags": {"titles": True}, "parallel": 2, "context": 4096}


async def test_the_model_writes_a_title_and_the_chat_keeps_its_cache():
    async with chat_app("Five hours.", 'Title: "Sourdough timing."', "Yes.", **TITLED) as app:
        await app.say("how long does it rise")
        held = [list(sequence.ids) for sequence in app.engine.sequences]
        await app.see("chatui › Sourdough timing")
        await app.idle()
        assert stored_chats()[0].title == "Sourdough timing" and len(app.contents) == 2
        assert [sequence.ids for sequence in app.engine.sequences] == held
        await app.say("really?")
        assert app.session.untitled_chat() is None


async def test_an_answer_is_no_title_and_the_user_s_own_stays():
    async with chat_app("Hi.", "Here it is:\nA list", "Hi.", **TITLED) as app:
        await app.say("first words")
        app.session.write_a_title()
        await app.say("")
        await app.until(lambda: app.session.tick() or not app.session.busy)
        assert stored_chats()[0].title == "first words" and app.session.untitled_chat() is None
        await app.press("ctrl+n")
        await app.say("other words")
        await app.say("/rename Mine")
        assert app.session.untitled_chat() is None


async def test_an_engine_with_one_sequence_writes_no_title():
    async with chat_app("Hi.", flags={"titles": True}, context=4096) as app:
        await app.say("hello")
        assert app.session.untitled_chat() is None


async def test_the_list_groups_by_date_pins_and_previews():
    now = time.time()
    for title, days in (("bread", 0), ("tides", 3), ("wrens", 400)):
        chat = saved_chat(title, f"All about {title}.")
        with Store.open() as store:
            store._database.connection.execute("UPDATE chats SET updated = ? WHERE id = ?", (now - days * DAY, chat.id))
    async with chat_app(size=(200, 50)) as app:
        await app.press("ctrl+o")
        month = time.strftime("%B %Y", time.localtime(now - 400 * DAY))
        rows = [app.find(text)[1] for text in ("Today", "Last 7 days", month)]
        assert rows == sorted(rows) and "All about bread." in app.text
        await app.press("down", "down")
        assert "All about wrens." in app.text and "All about bread." not in app.text
        await app.press("ctrl+p", "escape", "ctrl+o")
        assert app.find("Pinned")[1] < app.find("Today")[1] and "All about wrens." in app.text and month not in app.text
        await app.resize(80, 24)
        assert "All about" not in app.text
        await app.type("zebra")
        assert "No chat matches “zebra”." in app.text


async def test_a_reopened_chat_offers_its_own_model():
    async with chat_app("Hi.", model="org/first") as app:
        await app.say("hello")
        await app.say("/model org/second")
        assert "wrote this chat" not in app.text
        await app.press("ctrl+n", "ctrl+o", "enter")
        assert "first wrote this chat" in app.text
        await app.click("/chat-model")
        await app.idle()
        assert app.session.slot.name == "org/first" and "wrote this chat" not in app.text


async def test_a_one_off_system_prompt_stays_with_its_chat():
    async with chat_app("Arr.", "Hi.") as app:
        await app.say("/set system Be kind")
        await app.say("/system Be a pirate")
        await app.say("/set threads 1")
        await app.say("hello")
        assert "Be a pirate" in prompt_of(app.engine) and stored_chats()[0].system == "Be a pirate"
        await app.say("/clear")
        assert (app.contents, app.session.chat.system) == ([], "Be a pirate")
        await app.press("ctrl+n")
        assert app.session.chat.system == "Be kind"


async def test_a_summary_takes_the_chat_s_place_in_the_context_and_the_transcript_stays():
    async with chat_app("Noted. " * 200, "The code is 42.", "It is 42.", "Sure.", context=2000) as app:
        await app.say("My secret code is 42")
        assert "The context is nearly full" in app.text
        await app.click("/summarize")
        await app.idle()
        assert "My secret code" in prompt_of(app.engine)
        assert "2 earlier messages summed up" in app.text and "The code is 42." in app.text
        assert "nearly full" not in app.text
        await app.say("Which code?")
        assert "The code is 42." in prompt_of(app.engine) and "My secret" not in prompt_of(app.engine)
        (saved,) = stored_chats()
        assert [bool(one.asks_for_summary) for one in saved.branch()] == [False, False, True, False, False, False]
        app.session.conversation.delete(app.session.chat.branch()[2])
        await app.press("f7")
        assert "Summarize" not in app.text and "Noted." in app.text


async def test_a_summary_that_was_cut_short_is_not_used():
    async with chat_app("Noted.", "The code is", "Yes.", context=2000) as app:
        await app.say("My secret code is 42")
        await app.say("/set max_tokens 5")
        await app.say("/summarize")
        await app.say("Go on")
        assert "My secret code" in prompt_of(app.engine) and "summed up" not in app.text


@pytest.mark.parametrize("count", [1, 300])
async def test_an_import_tells_what_it_did(count, tmp_path):
    chats = [{"messages": [{"role": "user", "content": f"Question {number}"}]} for number in range(count)]
    (tmp_path / "all.json").write_text(json.dumps([*chats, {"messages": 5}]))
    async with chat_app() as app:
        await app.paste(f"/import {tmp_path / 'all.json'}")
        await app.say("")
        assert f"Imported {count} chat" in app.words and "Skipped 1" in app.words
        assert app.contents == (["Question 0"] if count == 1 else []) and len(stored_chats()) == count


@pytest.mark.parametrize(("stops", "told"), [(True, "The import was stopped"), (False, "Imported 1 chat")])
async def test_escape_stops_an_import_and_unloading_the_model_does_not(stops, told, tmp_path, monkeypatch):
    may_go_on = threading.Event()
    monkeypatch.setattr(importing, "import_chats", lambda *arguments: may_go_on.wait() and import_chats(*arguments))
    (tmp_path / "one.json").write_text(json.dumps([{"role": "user", "content": "Question"}]))
    async with chat_app() as app:
        app.session.start_import(tmp_path / "one.json")
        await (app.press("escape") if stops else app.send("/unload"))
        may_go_on.set()
        await app.see(told)
        assert len(stored_chats()) == (0 if stops else 1)


async def test_a_query_wider_than_its_field_scrolls_with_the_cursor():
    async with chat_app() as app:
        await app.press("ctrl+o")
        field_row = app.find("earch all chats")[1]
        await app.paste("first " + "x" * 200)
        await app.type(" last")
        assert "x last" in app.lines[field_row] and "first" not in app.lines[field_row]
        await app.press("home")
        await app.until(lambda: "first x" in app.lines[field_row])
        await app.press("end", "ctrl+u")
        await app.type("short")
        await app.until(lambda: " short " in app.lines[field_row])
