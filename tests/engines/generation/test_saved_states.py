import pytest

from chatui.engines.core.contract import Feed
from chatui.engines.generation import saved_states
from chatui.engines.generation.prefix_cache import PrefixCache
from support.scripted import ResumableEngine

CHAT = [*range(200)]


def run(cache, engine, ids, owner=""):
    sequence = cache.acquire([], False, owner)
    assert engine.reserve(sequence, len(ids))
    engine.step([Feed(sequence, ids, 0)])
    cache.release(sequence)


def save(folder, ids):
    cache = PrefixCache(engine := ResumableEngine(), folder)
    run(cache, engine, ids)
    cache.save()


def restored(engine, folder, ids):
    cache = PrefixCache(engine, folder)
    cache.recall(ids)
    return cache.acquire(ids, False, "").ids


def test_a_saved_prefix_is_restored_after_a_restart(tmp_path):
    save(tmp_path, CHAT)
    save(tmp_path, CHAT[:80] + [7] * 100)
    assert restored(ResumableEngine(), tmp_path, [*CHAT[:150], 0, 0]) == CHAT[:150]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_another_model_or_a_smaller_context_does_not_take_it(tmp_path):
    save(tmp_path, CHAT)
    other = ResumableEngine()
    other.state_key = "two"
    assert restored(other, tmp_path, CHAT) == []
    assert restored(ResumableEngine(context=190), tmp_path, CHAT[:150]) == []


@pytest.mark.parametrize("damage", [lambda data: data[:99], lambda data: data.replace(b"\x96\0\0\0", bytes(4), 1)])
def test_a_damaged_state_is_dropped(tmp_path, damage):
    save(tmp_path, CHAT)
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert restored(ResumableEngine(), tmp_path, CHAT) == []
    assert not path.exists()


def test_a_growing_chat_keeps_one_file_and_the_folder_is_bounded(tmp_path, monkeypatch):
    for length in (100, 150, 200):
        save(tmp_path, CHAT[:length])
    (path,) = tmp_path.iterdir()
    monkeypatch.setattr(saved_states, "MAX_BYTES", 2 * path.stat().st_size)
    for first in (1, 2, 3):
        save(tmp_path, [first, *CHAT[1:]])
    assert len(list(tmp_path.iterdir())) == 2


def test_a_state_that_does_not_fit_now_stays_on_disk(tmp_path):
    save(tmp_path, CHAT)
    assert restored(ResumableEngine(room=199), tmp_path, CHAT) == []
    cache = PrefixCache(engine := ResumableEngine(room=250), tmp_path)
    run(cache, engine, [7] * 100)
    cache.recall(CHAT)
    assert [sequence.ids for sequence in engine.sequences] == [CHAT]


def test_a_chat_saves_its_own_sequence_and_never_another_chats(tmp_path):
    cache = PrefixCache(engine := ResumableEngine(), tmp_path)
    run(cache, engine, CHAT, "first")
    run(cache, engine, [7] * 100, "second")
    cache.save("third")
    assert not list(tmp_path.iterdir())
    cache.save("first")
    assert restored(ResumableEngine(), tmp_path, CHAT) == CHAT
    saved_states.erase_states(tmp_path, "first")
    assert not list(tmp_path.iterdir())
