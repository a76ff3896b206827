"""One file of packed matrices: their arrays, aligned; then a JSON index; then the index's length and checksum."""

import json
import os
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from chatui.engines.core.progress import Monitor, Progress
from chatui.kernels.cpu.memory import ALIGNMENT, map_file
from chatui.kernels.layouts import Affine, Array, Matrix, Table

VERSION = 2
TRAILER = struct.Struct("<QI")
LAYOUT_FIELDS = ("rows", "columns", "bits", "group", "multiplier", "rounds_per_token", "rotation")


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
    """The checksums read the whole file, which for a large model on a cold disk takes a while."""
    with path.open("rb") as file:
        index = _read_index(file)
        data = map_file(file)

    def read_array(record: dict[str, Any], dtype: type[np.generic]) -> Array:
        array: Array = np.ndarray(record["shape"], dtype, data, record["offset"])
        if _checksum(array) != record["checksum"]:
            raise DamagedEntry
        return array

    def read_matrix(record: dict[str, Any]) -> Matrix:
        planes, factors = read_array(record["planes"], np.uint32), read_array(record["factors"], np.float16)
        fields = {"planes": planes, "factors": factors, **record["layout"]}
        if order := record["column_order"]:
            fields["column_order"] = read_array(order, np.int32)
        centroids = record.get("centroids")
        return Table(centroids=np.array(centroids, np.float32), **fields) if centroids else Affine(**fields)

    matrices: dict[str, Matrix] = {}
    for name, record in index["matrices"].items():
        monitor.report(Progress("Reading the weights", len(matrices), len(index["matrices"])))
        matrices[name] = read_matrix(record)
    return matrices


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
