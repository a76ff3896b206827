import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from chatui.engines.core.errors import Cancelled
from chatui.engines.core.progress import Monitor, Notice
from chatui.engines.quantization.packed_cache import PackedCache, source_key
from chatui.kernels.selftest.fixtures import random_matrix

FORMS = ("affine8-32", "affine4-64-offset", "table2-64", "ternary")
MATRICES = {form: random_matrix(np.random.default_rng(0), form, 40, 100) for form in FORMS}


class User:
    """Fetches entries, and notes how often it had to build one and what it was told."""

    def __init__(self, cache):
        self.cache, self.builds, self.events = cache, 0, []
        self.monitor = Monitor(self.events.append)

    @property
    def notices(self):
        return " ".join(event.text for event in self.events if isinstance(event, Notice))

    def fetch(self, key="key", meanwhile=lambda: None, size=20_000):
        def pack():
            self.builds += 1
            for item in MATRICES.items():
                yield item
                meanwhile()

        found = self.cache.fetch(key, {"model": key, "quant": "int8"}, size, pack, self.monitor)
        for name, matrix in MATRICES.items():
            assert (found[name].expand() == matrix.expand()).all()
            assert found[name].rounds_per_token == matrix.rounds_per_token


@pytest.fixture
def user():
    return User(PackedCache())


def test_an_entry_is_built_once(user):
    user.fetch()
    user.fetch()
    assert (user.builds, user.notices) == (1, "")


def test_any_damage_is_noticed_and_mended(user):
    user.fetch()
    path = user.cache.entries()[0].path
    whole = path.read_bytes()
    places = [*np.random.default_rng(0).integers(len(whole), size=40), *range(len(whole) - 13, len(whole))]
    flipped = [whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :] for at in places]
    damaged = [b"", whole[:5], whole[: len(whole) // 2], whole[64:], whole + b"\n", bytes(len(whole)), *flipped]
    for content in damaged:
        path.unlink()
        path.write_bytes(content)
        user.fetch()
    assert user.builds == 1 + len(damaged) and "damaged" in user.notices


def test_a_cancelled_build_leaves_nothing(user):
    with pytest.raises(Cancelled):
        user.fetch(meanwhile=lambda: (user.monitor.cancel(), user.monitor.check()))
    assert [path for path in user.cache.folder.iterdir() if path.suffix != ".lock"] == []


def test_a_second_loader_waits_for_the_first_and_builds_nothing(user):
    other, is_waiting = User(PackedCache()), threading.Event()
    other.monitor = Monitor(lambda _: is_waiting.set())
    with ThreadPoolExecutor(1) as pool:
        started = []

        def let_the_other_arrive():
            if not started:
                started.append(pool.submit(other.fetch))
                assert is_waiting.wait(60)
                other.cache.remove_leftovers()  # Must spare the file that is being written.

        user.fetch(meanwhile=let_the_other_arrive)
        started[0].result()
    assert (user.builds, other.builds) == (1, 0)


def test_the_least_recently_used_entry_makes_room(user):
    for age, key in enumerate("ab"):
        user.fetch(key)
        os.utime(user.cache.folder / f"{key}.packed", (age, age))
    user.fetch("a")
    size = user.cache.entries()[0].size
    user.cache.max_bytes = int(2.5 * size)
    (user.cache.folder / "killed.partial").write_bytes(b"half")
    user.fetch("c", size=size)
    assert {entry.model for entry in user.cache.entries()} == {"a", "c"}
    assert not list(user.cache.folder.glob("*.partial"))


def test_a_folder_that_cannot_be_made_gives_a_notice(tmp_path):
    (tmp_path / "file").touch()
    user = User(PackedCache(str(tmp_path / "file")))
    user.fetch()
    assert "Cannot cache the model" in user.notices


def test_a_disk_that_fills_up_gives_a_notice(user):
    faults = [OSError(errno.ENOSPC, "No space left on device")]

    def fail_once():
        if faults:
            raise faults.pop()

    user.fetch(meanwhile=fail_once)
    assert "No space left" in user.notices and user.cache.entries() == []


def test_the_key_follows_the_files_and_the_settings(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"one")
    keys = [source_key([path], "int8"), source_key([path], "int8"), source_key([path], "int4")]
    os.utime(path, (1, 1))
    assert keys[0] == keys[1] and len({*keys, source_key([path], "int8")}) == 3
