"""Several copies of the app on one store, and a store that refuses to save."""

import errno

import pytest

from chatui.app.config import Config
from chatui.app.session.attachments import Outgoing
from chatui.app.session.session import Session
from chatui.app.store import Store, database
from chatui.app.store.records import ChatMessage
from support.app_driver import chat_app, saved_chat, stored_chats, stored_draft
from support.processes import scripted_app, wait_until


@pytest.fixture
def start():
    """Starts a copy of the app, without its screen."""
    sessions = []

    def start():
        sessions.append(Session(Store.open(), Config(), {}))
        return sessions[-1]

    yield start
    for session in sessions:
        session.worker.close(5)
        session.store.close()


def write(session, text):
    session.draft = text
    session.keep_draft()


def test_a_copy_writes_only_a_draft_that_it_changed(start):
    first, second = start(), start()
    write(first, "mine")
    first.close(5)
    second.close(5)
    assert start().draft == "mine"


@pytest.mark.parametrize("in_a_saved_chat", [False, True])
def test_two_drafts_for_one_chat_are_both_kept(start, in_a_saved_chat):
    chat_id = saved_chat("hello").id if in_a_saved_chat else None
    copies = start(), start()
    for session, text in zip(copies, ("one", "two"), strict=True):
        session.open_chat(chat_id)
        write(session, text[0])
        write(session, text)
    for session in copies:
        session.close(5)
    later = start()
    later.open_chat(chat_id)
    assert later.draft == "one\n\ntwo"
    write(later, "")
    assert stored_draft(chat_id) == ""


def test_what_one_copy_is_writing_is_not_offered_to_another(start):
    first = start()
    first.conversation.submit(Outgoing("waits for a model", ()))
    second = start()
    assert second.draft == ""
    write(second, "typed")
    write(second, "")
    second.close(5)
    assert stored_draft() == "waits for a model"


def test_a_queued_message_outlives_a_kill_and_another_copy(start):
    with scripted_app("talker") as terminal:
        terminal.expect("is ready")
        terminal.send("first\r")
        terminal.expect("w3")
        (chat,) = stored_chats()
        other = start()
        other.open_chat(chat.id)
        terminal.send("queued\r")
        wait_until(terminal, lambda: stored_draft(chat.id) == "queued")
        terminal.process.kill()
    other.close(5)
    later = start()
    later.open_chat(chat.id)
    assert later.draft == "queued"


def test_the_draft_of_a_chat_that_another_copy_deleted_comes_back_in_a_new_chat(start):
    chat, first = saved_chat("hello"), start()
    first.open_chat(chat.id)
    write(first, "still writing")
    start().delete_chat(chat.id)
    first.close(5)
    assert start().draft == "still writing"


def test_system_prompts_and_presets_of_another_copy_stay(start):
    chat, copies = saved_chat("hello"), (start(), start())
    for session in copies:
        session.open_chat(chat.id)
        session.settings.use("model")
    first, second = copies
    first.change_settings({"system": "Be brief."})
    first.store.preferences.save_preset("first", {"system": "1"})
    second.change_settings({"top_k": 5})
    second.store.preferences.save_preset("second", {"system": "2"})
    second.store.keep(second.chat, second.chat.add(ChatMessage(role="user", content="a branch")))
    with Store.open() as store:
        assert store.load(chat.id).system == "Be brief."
        assert store.preferences.settings("model") == {"system": "Be brief.", "top_k": 5}
        assert set(store.preferences.presets()) == {"first", "second"}


def test_taking_a_message_back_keeps_what_another_copy_added():
    with Store.open() as store, Store.open() as other:
        chat = saved_chat("refused", store=store)
        theirs = other.load(chat.id)
        other.save(theirs, [theirs.add(ChatMessage(parent=theirs.current, role="user", content="theirs"))])
        store.take_back(chat, chat.branch()[0])
        loaded = store.load(chat.id)
        assert [message.content for message in loaded.branch()] == ["theirs"]
        assert loaded.children(None) == loaded.branch()


@pytest.mark.parametrize("keys", [["ctrl+q"], ["ctrl+c", "ctrl+c"], ["ctrl+o", "ctrl+q"]])
async def test_quitting_warns_of_a_draft_that_a_full_disk_refused(monkeypatch, keys):
    async with chat_app(size=(200, 24)) as app:
        connection, exits = app.session.store._database.connection, []
        connection.execute("PRAGMA max_page_count = 1")
        await app.paste("word " * 4000)
        with monkeypatch.context() as patch:
            patch.setattr(app.app, "exit", lambda: exits.append(True))
            await app.press(*keys)
            await app.see("quit again to lose it")
        assert not exits
        assert "Not saved: the draft. The disk that holds" in app.words
        connection.execute("PRAGMA max_page_count = 1000000")
        await app.until(lambda: "ot saved" not in app.text)  # With no key pressed.
        assert stored_draft() == "word " * 4000


async def test_a_start_on_a_full_disk_saves_as_soon_as_there_is_room(monkeypatch):
    def refuse(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    earlier = saved_chat("earlier")
    create = database.create_private
    monkeypatch.setattr(database, "create_private", refuse)
    async with chat_app("ok", size=(200, 24)) as app:
        assert "is full" in app.words
        await app.say("first")
        await app.type("unsent")
        await app.press("ctrl+n", "ctrl+o")
        assert "earlier" in app.text
        await app.press(*"firs", "enter")
        assert (app.contents, app.draft) == (["first", "ok"], "unsent")
        monkeypatch.setattr(database, "create_private", create)
        await app.press("escape")
        await app.say("")
        assert "ot saved" not in app.text
    chats = stored_chats()
    assert [message.content for message in chats[0].branch()] == ["first", "ok", "unsent", "ok"]
    assert chats[1].id == earlier.id
    with Store.open() as store:
        assert store.preferences.last_model == "scripted"


async def test_search_lists_an_old_chat_behind_many_newer_matches():
    saved_chat("old one", "python once")
    saved_chat("by its system prompt", system="You teach Python.")
    saved_chat("new one", *["python again"] * 60)
    async with chat_app(size=(80, 40)) as app:
        await app.press("ctrl+o", *"python")
        assert "· and more" not in app.text
        await app.press("up")
        for text in ("python once", "You teach Python.", "· and more"):
            assert text in app.text
        await app.press("enter")
        assert app.contents == ["by its system prompt"]


async def test_a_search_that_is_cut_says_so_and_can_show_the_rest():
    with Store.open() as store:
        for number in range(103):
            saved_chat(f"chat {number}", "python", store=store)
    async with chat_app() as app:
        await app.press("ctrl+o", *"python")
        assert "More than 50 chats match" in app.text
        await app.press("enter", "up", "enter")
        assert app.contents == ["chat 0", "python"]


async def test_chats_with_very_many_matches_are_listed_a_screenful_at_first_and_then_all():
    with Store.open() as store:
        for number in range(25):
            saved_chat(f"chat {number}", *["python"] * 80, store=store)
        assert len({hit.chat_id for hit in store.search("python").hits}) == 25
    async with chat_app() as app:
        await app.press("ctrl+o", *"python")
        assert "More than 20 chats match" in app.text
        await app.press("enter", "up", "enter")
        assert app.contents[0] == "chat 0"


async def test_a_repair_behind_the_chat_list_is_still_said_once_a_chat_is_open():
    saved_chat("sound", "plum")
    damaged = saved_chat("damaged", "plum")
    with Store.open() as store:
        store._database.connection.execute("UPDATE messages SET record = zeroblob(50) WHERE chat = ?", (damaged.id,))
    async with chat_app("ok") as app:
        await app.press("ctrl+o", *"plum", "enter")
        assert app.contents == ["sound", "plum"]
        assert "The saved chats were damaged" in app.words
        await app.press("escape")
        await app.say("go on")
        assert "were damaged" not in app.words
