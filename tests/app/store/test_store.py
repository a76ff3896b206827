import sqlite3
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from chatui.app.store import Store, database, filesystem
from chatui.app.store.chat import Chat
from chatui.app.store.database import StoreError
from chatui.app.store.records import ChatMessage, SampledToken
from chatui.engines.core.errors import ChatuiError
from support.app_driver import saved_chat, stored_chats

WRITER = """
from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.app.store.records import ChatMessage
with Store.open() as store:
    assert not store.notices, store.notices
    chat = Chat()
    for number in range(50):
        store.save(chat, [chat.add(ChatMessage(parent=chat.current, role="user", content=str(number)))])
"""


@pytest.fixture
def path(chatui_home):
    return chatui_home / "data" / "chats.db"


@pytest.mark.parametrize(
    ("query", "match"),
    [
        ("cafe", "Café"),
        ("CRÈME brul", "creme"),
        ("strasse", "Straße"),
        ("美味", "美味"),
        ("猫", "猫"),
        ("한국", "한국"),
        ("οδος", "Οδός"),
        ("snake_case", "snake_case"),
        ('AND "near', "and"),
        ("c++", "C++"),
    ],
)
@pytest.mark.parametrize("is_indexed", [True, False])
def test_search_is_blind_to_accents_and_case_and_reads_unspaced_scripts(query, match, is_indexed):
    text = "Straße Café creme brûlée 猫は美味しい 한국어를 Οδός snake_case C++ and near"
    with Store.open() as store:
        saved_chat("other", "味美", store=store, system="other 味美 decaf")
        chat = saved_chat(text, store=store) if is_indexed else saved_chat("hello", system=text, store=store)
        assert [(hit.chat_id, hit.match) for hit in store.search(query).hits] == [(chat.id, match)]


@pytest.mark.parametrize("query", ['"', "*", "x OR other", "NEAR(a b)", "text:other", "'; DROP TABLE chats; --", "\0x"])
def test_a_query_is_only_text(query):
    with Store.open() as store:
        saved_chat("other", store=store)
        assert store.search(query).hits == []
        assert len(store.search("other").hits) == 1


@pytest.mark.parametrize(
    "query", ["move", "moved", "movee", "stor", "move stor", "plan", "long", "move \ufe70", "zzzz"]
)
def test_a_long_prefix_finds_every_word_that_it_begins(query):
    few, many = ["move", "moved", "move2", "movers", "mov", "movf"], [f"stor{number}" for number in range(12)]
    texts = [*few, *many, "movers stor7", "plan", "planß", "planλ", "long" + "ภ" * 3, "longa" + "λ" * 20_000]
    prefixes = query.replace("\ufe70", "").split()  # A letter that folds to nothing but a mark.
    with Store.open() as store:
        chats = {saved_chat(text, store=store).id: text.split() for text in texts}
        expected = {
            chat_id
            for chat_id, words in chats.items()
            if all(any(word.startswith(prefix) for word in words) for prefix in prefixes)
        }
        assert {hit.chat_id for hit in store.search(query).hits} == expected


def test_a_running_reply_adds_only_its_new_tokens_and_is_found_after_a_crash():
    with Store.open() as store:
        chat = saved_chat("go", store=store)
        reply = chat.add(ChatMessage(parent=chat.current, role="assistant"))
        tokens = chat.tokens[reply.id] = []
        for number in range(3):
            reply.content += "plum "
            tokens += [SampledToken(number, "plum ", -1.0, ())] * 2
            store.save(chat, [reply], running=True)
        assert store._database.connection.execute("SELECT position FROM tokens").fetchall() == [(0,), (2,), (4,)]
    with Store.open() as store:
        assert store.tokens(store.load(chat.id), reply) == tokens
        assert [hit.message_id for hit in store.search("plum").hits] == [reply.id]


def test_a_deleted_chat_is_gone_from_the_search_and_the_file(path):
    with Store.open() as store:
        saved_chat("kept", store=store)
        store.delete(saved_chat("my swordfish", store=store).id)
        assert store.search("swordfish").hits == []
    assert b"my swordfish" not in path.read_bytes()


def test_only_the_owner_can_read_the_store(path):
    with Store.open() as store:
        saved_chat("secret", store=store)
        assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700


def test_a_newer_store_is_refused_untouched(path):
    saved_chat("hello")
    connection = sqlite3.connect(path)
    connection.execute("PRAGMA user_version = 3")
    connection.close()
    before = path.read_bytes()
    with pytest.raises(ChatuiError, match="newer chatui"):
        Store.open()
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


def test_damage_in_the_middle_is_set_aside_and_sound_chats_are_recovered(path):
    with Store.open() as store:
        first = saved_chat("first", "a" * 9000, store=store)
        lost = saved_chat("lost", "LOST " * 9000, store=store)
        last = saved_chat("last", "z" * 9000, store=store)
    data = bytearray(path.read_bytes())
    page = (data.index(b"LOST " * 700) // 4096 + 2) * 4096
    data[page : page + 4096] = bytes(4096)
    path.write_bytes(data)
    with Store.open() as store:
        assert store.load(lost.id).branch()[1].content.count("LOST ") > 8000
        assert "3 chats with 6 messages" in store.notices[0]
        assert {summary.id for summary in store.chats()} == {first.id, lost.id, last.id}
        assert store.load(last.id).branch()[1].content == "z" * 9000
        assert len(store.search("first").hits) == 1
    assert data in [aside.read_bytes() for aside in path.parent.glob("*.damaged-*")]


@pytest.mark.parametrize("networked", [False, True])
def test_a_lock_is_never_taken_for_damage(path, monkeypatch, networked):
    monkeypatch.setattr(database, "LOCK_WAIT_S", 0.01)
    monkeypatch.setattr(database, "is_networked", lambda folder: networked)
    saved_chat("hello")
    with Store.open() as store, Store.open() as other:
        assert store._database.connection.execute("PRAGMA journal_mode").fetchone()[0] == (
            "delete" if networked else "wal"
        )
        other._database.connection.execute("BEGIN EXCLUSIVE")
        with pytest.raises(StoreError, match="locked"):
            saved_chat("more", store=store)
        Store.open().close()
    with Store.open() as store:
        assert (len(store.chats()), store.notices) == (1, [])
    assert [file.name for file in path.parent.iterdir()] == ["chats.db"]


def test_the_nearest_mount_decides_whether_a_folder_is_on_the_network(monkeypatch):
    kinds = {"/": "ext4", "/srv/home": "nfs4", "/srv/home/me/disk": "xfs"}
    mounts = [SimpleNamespace(mountpoint=place, fstype=kind) for place, kind in kinds.items()]
    monkeypatch.setattr(filesystem.psutil, "disk_partitions", lambda all: mounts)
    places = ("/srv/home/me", "/srv/home/me/disk/a", "/srv/homes")
    assert [filesystem.is_networked(Path(place)) for place in places] == [True, False, False]


def test_a_folder_that_cannot_be_made_is_named_and_a_chat_waits_in_memory_until_it_can(chatui_home):
    chatui_home.write_text("a file is in the way")
    with Store.open() as store:
        assert "Not a directory" in store.unwritable
        chat = Chat()
        store.keep(chat, chat.add(ChatMessage(role="user", content="hello")))
        assert store.load(chat.id).title == "hello"
        chatui_home.unlink()
        store.backlog.flush()
    assert [chat.title for chat in stored_chats()] == ["hello"]


def test_several_copies_start_and_write_at_once():
    writers = [subprocess.Popen([sys.executable, "-P", "-c", WRITER]) for _ in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    with Store.open() as store:
        assert [len(store.load(summary.id).branch()) for summary in store.chats()] == [50] * 4


def test_a_chat_that_another_copy_deleted_is_saved_whole_again():
    with Store.open() as store, Store.open() as other:
        chat = saved_chat("a", "b", store=store)
        other.delete(chat.id)
        store.save(chat, [chat.add(ChatMessage(parent=chat.current, role="user", content="c"))])
        assert [message.content for message in other.load(chat.id).branch()] == ["a", "b", "c"]
