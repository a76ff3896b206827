import os

import pytest

from chatui.engines.core.disk_cache import DiskCache, files_key
from chatui.engines.core.files import SHARED


def names(cache):
    return [file.path.name for file in cache.files()]


@pytest.fixture
def cache(tmp_path):
    """Three entries of ten bytes, of which `a` is the oldest."""
    cache = DiskCache(tmp_path / "cache")
    for age, name in enumerate("abc"):
        cache.write(name, bytes(10))
        os.utime(cache.folder / name, (age, age))
    return cache


def test_the_key_notices_a_replacement_of_the_same_size_and_time(tmp_path):
    path, other = tmp_path / "weights", tmp_path / "other"
    for file, content in ((path, b"one"), (other, b"two")):
        file.write_bytes(content)
        os.utime(file, (1, 1))
    key = files_key([path], "int8")
    assert key == files_key([path], "int8")
    assert key != files_key([path], "int4")
    other.replace(path)
    assert key != files_key([path], "int8")


@pytest.mark.parametrize("limits", [{"max_bytes": 29}, {"max_bytes": 99, "max_files": 2}])
def test_trimming_evicts_the_least_recently_used(cache, limits):
    cache.mark_used(cache.folder / "a")
    cache.trim(**limits)
    assert names(cache) == ["a", "c"]


def test_an_interrupted_write_keeps_the_old_entry(cache):
    with pytest.raises(KeyboardInterrupt), cache.writing("a") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert cache.read("a") == bytes(10)
    assert names(cache) == ["c", "b", "a"]


def test_an_unusable_folder_is_only_a_miss(tmp_path):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file")
    cache.write("a", b"data")
    assert cache.read("a") is None


def test_entries_are_private_unless_shared(cache, tmp_path):
    DiskCache(tmp_path, SHARED).write("shared", b"")
    (tmp_path / "ordinary").touch()
    assert (cache.folder / "a").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "shared").stat().st_mode == (tmp_path / "ordinary").stat().st_mode
