"""One file of packed matrices: their arrays, aligned; then a JSON index; then the index's length and checksum."""

import json
import os
import struct
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.hardware.cores_and_memory import compute_threads
from chatui.kernels.cpu.memory import ALIGNMENT, map_file
from chatui.kernels.layouts import Affine, Array, Matrix, Table

VERSION = 2
TRAILER = struct.Struct("<QI")
LAYOUT_FIELDS = ("rows", "columns", "bits", "group", "multiplier", "rounds_per_token", "rotation")
_ARRAY_TYPES = {"planes": np.uint32, "factors": np.float16, "column_order": np.int32}
_ARRAYS_PER_TASK = 8
_MOST_THREADS = 4  # For the checksums: one core cannot read at the memory's full speed.


class DamagedEntry(Exception):
    """A checksum does not match, or the file is of another version."""


def write_packed(file: BinaryIO, about: dict[str, str], matrices: Iterable[tuple[str, Affine | Table]]) -> None:
    """`about` is the metadata that `chatui cache` lists."""

    def write_array(array: Array) -> dict[str, Any]:
        array = np.ascontiguousarray(array)
        file.write(bytes(-file.tell() % ALIGNMENT))
        record = {"offset": file.tell(), "shape": array.shape, "checksum": _checksum(array)}
        file.write(array.reshape(-1).data)
        return record

    records = {
        name: {
            "layout": {field: getattr(matrix, field) for field in LAYOUT_FIELDS},
            "centroids": matrix.centroids.tolist() if isinstance(matrix, Table) else None,
            "planes": write_array(matrix.planes),
            "factors": write_array(matrix.factors),
            "column_order": None if matrix.column_order is None else write_array(matrix.column_order),
        }
        for name, matrix in matrices
    }
    index = json.dumps({"version": VERSION, "about": about, "matrices": records}).encode()
    file.write(index + TRAILER.pack(len(index), zlib.crc32(index)))


def read_about(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        about: dict[str, str] = _read_index(file)["about"]
    return about


def read_packed(path: Path, monitor: Monitor) -> dict[str, Matrix]:
    with path.open("rb") as file:
        records = _read_index(file)["matrices"]
        data = map_file(file)
    arrays = {name: _arrays_of(record, data) for name, record in records.items()}
    _verify(
        [(array, records[name][key]["checksum"]) for name in arrays for key, array in arrays[name].items()], monitor
    )
    return {name: _matrix_of(record, arrays[name]) for name, record in records.items()}


def _arrays_of(record: dict[str, Any], data: Array) -> dict[str, Array]:
    return {
        key: np.ndarray(place["shape"], dtype, data, place["offset"])
        for key, dtype in _ARRAY_TYPES.items()
        if (place := record[key])
    }


def _matrix_of(record: dict[str, Any], arrays: dict[str, Array]) -> Matrix:
    fields, centroids = arrays | record["layout"], record.get("centroids")
    return Table(centroids=np.array(centroids, np.float32), **fields) if centroids else Affine(**fields)


def _verify(checksummed: Sequence[tuple[Array, int]], monitor: Monitor) -> None:
    """This reads the whole file, which for a large model on a cold disk takes a while."""
    starts = range(0, len(checksummed), _ARRAYS_PER_TASK)

    def is_whole(start: int) -> bool:
        return all(_checksum(array) == checksum for array, checksum in checksummed[start : start + _ARRAYS_PER_TASK])

    threads = ThreadPoolExecutor(min(compute_threads(), _MOST_THREADS))
    try:
        for done, whole in enumerate(threads.map(is_whole, starts)):
            monitor.report(Progress("Reading the weights", done, len(starts)))
            if not whole:
                raise DamagedEntry
    finally:
        threads.shutdown(cancel_futures=True)


def _read_index(file: BinaryIO) -> dict[str, Any]:
    end = file.seek(0, os.SEEK_END) - TRAILER.size
    if end < 0:
        raise DamagedEntry
    file.seek(end)
    size, checksum = TRAILER.unpack(file.read(TRAILER.size))
    if not 0 < size <= end:
        raise DamagedEntry
    file.seek(end - size)
    text = file.read(size)
    if zlib.crc32(text) != checksum:
        raise DamagedEntry
    index: dict[str, Any] = json.loads(text)
    if index["version"] != VERSION:
        raise DamagedEntry
    return index


def _checksum(array: Array) -> int:
    """A plain sum, which runs at the speed of memory; a hash would double the time to the first token."""
    return int(array.reshape(-1).view(np.uint64).sum())
