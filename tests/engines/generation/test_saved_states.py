import pytest

from chatui.engines.generation import saved_states
from chatui.engines.generation.prefix_cache import PrefixCache
from support.scripted import ResumableEngine

CHAT = [*range(200)]


def save(folder, ids):
    cache = PrefixCache(ResumableEngine(), folder)
    cache.feed(ids, "none")
    cache.save()


def test_a_saved_prefix_is_restored_after_a_restart(tmp_path):
    save(tmp_path, CHAT)
    save(tmp_path, CHAT[:80] + [7] * 100)
    engine = ResumableEngine()
    assert PrefixCache(engine, tmp_path).keep_prefix([*CHAT[:150], 0, 0]) == 150
    assert engine.ids == CHAT[:150]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_another_model_or_a_smaller_context_does_not_take_it(tmp_path):
    save(tmp_path, CHAT)
    other = ResumableEngine()
    other.state_key = "two"
    assert PrefixCache(other, tmp_path).keep_prefix(CHAT) == 0
    assert PrefixCache(ResumableEngine(context=190), tmp_path).keep_prefix(CHAT[:150]) == 0


@pytest.mark.parametrize("damage", [lambda data: data[:99], lambda data: data.replace(b"\x96\0\0\0", bytes(4), 1)])
def test_a_damaged_state_is_dropped(tmp_path, damage):
    save(tmp_path, CHAT)
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert PrefixCache(ResumableEngine(), tmp_path).keep_prefix(CHAT) == 0
    assert not path.exists()


def test_a_growing_chat_keeps_one_file_and_the_folder_is_bounded(tmp_path, monkeypatch):
    for length in (100, 150, 200):
        save(tmp_path, CHAT[:length])
    (path,) = tmp_path.iterdir()
    monkeypatch.setattr(saved_states, "MAX_BYTES", 2 * path.stat().st_size)
    for first in (1, 2, 3):
        save(tmp_path, [first, *CHAT[1:]])
    assert len(list(tmp_path.iterdir())) == 2
