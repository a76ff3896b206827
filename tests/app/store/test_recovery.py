"""One damaged page costs only what was on it."""

import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from chatui.app.store import Store
from chatui.app.store.pages import read_rows
from chatui.app.store.records import ChatMessage, SampledToken
from chatui.app.store.recovery import LOST
from support.app_driver import saved_chat

PAGE = 4096


@pytest.fixture
def path(chatui_home):
    return chatui_home / "data" / "chats.db"


def fill(count):
    with Store.open() as store:
        chats = [saved_chat(f"Question {number}?", f"Answer {number}. " * 9, store=store) for number in range(count)]
        store.preferences.save_preset("brief", {"system": "Be brief."})
    return {message.id: (chat.id, message.content) for chat in chats for message in chat.messages.values()}


def replace_file(path, data):
    for file in path.parent.iterdir():
        file.unlink()
    path.write_bytes(data)


def with_page(data, number, page):
    return data[: number * PAGE] + page + data[(number + 1) * PAGE :]


def all_in_view():
    """Every message that a user can reach. The second pass sees the store after any repair that the first set off."""
    with Store.open() as store:
        for _ in range(2):
            found = {hit.chat_id for word in ("question", "answer") for hit in store.search(word).hits}
            chats = [store.load(summary.id) for summary in store.chats()]
        messages = {message.id: (chat.id, message.content) for chat in chats for message in chat.branch()}
        assert found == {chat_id for chat_id, _ in messages.values()}
        saved_chat("It can be written again.", store=store)
        return messages


@pytest.mark.parametrize("kind", ["zeros", "noise"])
def test_each_page_in_turn(path, kind):
    written, chance = fill(150), random.Random(1)
    data = path.read_bytes()
    for number in range(len(data) // PAGE):
        page = data[number * PAGE : (number + 1) * PAGE]
        replace_file(path, with_page(data, number, bytes(PAGE) if kind == "zeros" else chance.randbytes(PAGE)))
        elsewhere = {key: value for key, value in written.items() if f'{{"id":"{key}"'.encode() not in page}
        assert all_in_view() == elsewhere, f"page {number + 1}"


@pytest.mark.parametrize("cut", [1, PAGE, 3 * PAGE + 100])
def test_a_file_that_is_cut_short(path, cut):
    written = fill(150)
    data = path.read_bytes()
    replace_file(path, data[:-cut])
    found = all_in_view()
    assert found.keys() >= {key for key in written if f'{{"id":"{key}"'.encode() not in data[-cut - PAGE :]}
    assert len(found) > 250


def test_messages_whose_chat_row_is_gone_come_back_as_a_chat(path):
    chat = saved_chat("Where is Ostend?", "In Belgium.", title="A title that is lost")
    data = path.read_bytes()
    replace_file(path, with_page(data, data.index(b"A title that is lost") // PAGE, bytes(PAGE)))
    with Store.open() as store:
        assert [summary.title for summary in store.chats()] == ["Where is Ostend?"]
        assert [message.content for message in store.load(chat.id).branch()] == ["Where is Ostend?", "In Belgium."]
        assert "1 chat with 2 messages. Something is missing in 1 of them" in store.notices[0]


@pytest.mark.parametrize("shift", range(24))
def test_a_long_message_loses_only_the_text_on_the_bad_page(path, shift):
    """The shift makes a page end at every place within a word: inside an escape, and inside a character."""
    words = ["x" * shift, *(f'W{number:04}é\n"\\\x1b' for number in range(2000)), "x" * (24 - shift)]
    chat = saved_chat("before", "".join(words), "after")
    data = path.read_bytes()
    pages = [number for number in range(len(data) // PAGE) if data[number * PAGE :][:PAGE].count("é\\n".encode()) > 99]
    overflow = [number for number in pages if data[number * PAGE] == 0]
    assert len(overflow) > 5
    for number in overflow:
        replace_file(path, with_page(data, number, bytes(PAGE)))
        with Store.open() as store:
            before, long, after = store.load(chat.id).branch()
        start, end = long.content.split(LOST)
        assert (before.content, after.content) == ("before", "after")
        assert "".join(words).startswith(start) and "".join(words).endswith(end)
        assert len(start + end) > len("".join(words)) - PAGE


def test_tokens_drafts_and_presets_are_recovered(path):
    with Store.open() as store:
        chat = saved_chat("go", store=store)
        reply = chat.add(ChatMessage(parent=chat.current, role="assistant", content="ab"))
        tokens = chat.tokens[reply.id] = []
        for letter in "ab":
            tokens.append(SampledToken(ord(letter), letter, -1.0, ()))
            store.save(chat, [reply])
        draft = store.draft(chat.id)
        draft.keep("unsent", chat.id)
        draft.leave()
        store.preferences.save_preset("brief", {"system": "Be brief."})
    replace_file(path, with_page(path.read_bytes(), 0, bytes(PAGE)))
    with Store.open() as store:
        assert store.tokens(store.load(chat.id), reply) == tokens
        assert (store.draft(chat.id).text, store.preferences.presets()) == (
            "unsent",
            {"brief": {"system": "Be brief."}},
        )


def test_a_deleted_chat_does_not_come_back(path):
    with Store.open() as store:
        kept, deleted = (saved_chat(text * 3000, "reply", store=store) for text in ("kept ", "gone "))
        store.delete(deleted.id)
    replace_file(path, with_page(path.read_bytes(), 0, bytes(PAGE)))
    with Store.open() as store:
        assert [summary.id for summary in store.chats()] == [kept.id]


def test_a_copy_that_has_the_damaged_file_open_loses_nothing(path):
    old = saved_chat("old", "LONG " * 9000)
    with Store.open() as running:
        chat = saved_chat("only in the write-ahead log", store=running)
        running._database.connection.execute("UPDATE messages SET record = zeroblob(9) WHERE number = 1")
        with Store.open() as other:
            other.load(old.id)
            assert "were damaged" in other.notices[0]
            assert other.load(chat.id).title == "only in the write-ahead log"
        running.save(chat, [chat.add(ChatMessage(parent=chat.current, role="assistant", content="after the repair"))])
    with Store.open() as store:
        assert store.load(chat.id).branch()[-1].content == "after the repair"


def test_a_repair_that_has_no_room_leaves_the_file_and_still_shows_the_chats(path, monkeypatch):
    written = fill(20)
    damaged = with_page(path.read_bytes(), 0, bytes(PAGE))
    replace_file(path, damaged)
    usage = shutil.disk_usage(path.parent)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10))
        with Store.open() as store:
            assert (len(store.chats()), "its repair needs" in store.unwritable) == (20, True)
    assert path.read_bytes() == damaged
    assert all_in_view() == written


@pytest.mark.parametrize("page_bytes", [512, 4096, 65536])
def test_rows_are_read_as_sqlite_reads_them(tmp_path, page_bytes):
    chance = random.Random(page_bytes)
    numbers = [None, 0, 1, -1, 127, -40_000, 2**23, 2**40, -(2**63), 0.5]
    rows = [(chance.choice(numbers), chance.randbytes(chance.choice([0, 9, 470, 4061, 70_000]))) for _ in range(300)]
    with closing(sqlite3.connect(tmp_path / "any.db")) as connection, connection:
        connection.execute(f"PRAGMA page_size = {page_bytes}")
        connection.execute("CREATE TABLE t (a, b)")
        connection.executemany("INSERT INTO t VALUES (?, ?)", rows)
    found = {rowid: tuple(row) for rowid, row in read_rows((tmp_path / "any.db").read_bytes()) if len(row) == 2}
    assert found == dict(enumerate(rows, 1))
