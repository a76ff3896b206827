"""Safetensors files as numpy arrays, with bfloat16 held as uint16.

The library writes them. Its reader needs torch for bfloat16, which takes seconds to import, so the reader is ours.
"""

import errno
import json
import math
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import damaged
from chatui.kernels.layouts import Array

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
SHARD_BYTES = 1_000_000_000
_MAX_DIMENSIONS = 8
FLOAT_TYPES: dict[str, type[np.generic]] = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
TYPES: dict[str, type[np.generic]] = {
    **FLOAT_TYPES,
    **{"F64": np.float64, "I64": np.int64, "I32": np.int32, "I16": np.int16, "I8": np.int8},
    **{"U8": np.uint8, "U32": np.uint32, "BOOL": np.bool_},
}
# What torch and the library's writer call each type.
TYPE_NAMES = {
    **{"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64", "BOOL": "bool"},
    **{"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "U32": "uint32"},
}


class StoredTensor(Struct, frozen=True):
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(TYPES.get(self.dtype, np.uint8)).itemsize

    def rows(self, part: slice) -> "StoredTensor":
        row_bytes = replace(self, shape=self.shape[1:]).nbytes
        shape = (part.stop - part.start, *self.shape[1:])
        return replace(self, shape=shape, offset=self.offset + part.start * row_bytes)

    def read(self) -> Array:
        if self.dtype not in TYPES:
            raise ChatuiError(f"{self.path} stores {self.name} as {self.dtype}. Use --engine transformers.")
        values = np.empty(self.shape, TYPES[self.dtype])
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                size = file.readinto(values.reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise unreadable(self.path, error) from error
        if size != values.nbytes:
            raise damaged(self.path, f"it ends within {self.name}")
        return values


def unreadable(path: Path, error: OSError) -> ChatuiError:
    return ChatuiError(f"Cannot read {path}: {error.strerror}. Check the file, or download the model again.")


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            file_bytes, header_bytes = path.stat().st_size, int.from_bytes(file.read(8), "little")
            if header_bytes > min(MAX_HEADER_BYTES, file_bytes - 8):
                raise damaged(path, f"its header does not fit its {file_bytes:,} bytes")
            header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        return {name: _checked(path, name, entry, 8 + header_bytes, file_bytes) for name, entry in header.items()}
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged(path, "its header is not a table of tensors") from error


def _checked(path: Path, name: str, entry: dict[str, Any], data_start: int, file_bytes: int) -> StoredTensor:
    dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if len(shape) > _MAX_DIMENSIONS or not all(map(_is_size, (*shape, start, end))):
        raise ValueError(name)
    if data_start + end > file_bytes:
        raise damaged(path, f"it is cut short: {name} ends at byte {data_start + end:,} of {file_bytes:,}")
    if dtype in TYPES and end - start != math.prod(shape) * np.dtype(TYPES[dtype]).itemsize:
        raise damaged(path, f"the size of {name} does not match its shape")
    return StoredTensor(path, name, dtype, shape, data_start + start)


def _is_size(number: object) -> bool:
    return type(number) is int and 0 <= number < 2**62


def write_shards(folder: Path, tensors: Iterable[tuple[str, Array]]) -> None:
    """Writes `model.safetensors`, or shards and their index. Only one shard is in memory at a time."""
    shards: list[list[str]] = []
    pending: dict[str, Array] = {}
    total = 0

    def flush() -> None:
        write_tensors(folder / f"{len(shards)}.safetensors", pending)
        shards.append(list(pending))
        pending.clear()

    for name, values in tensors:
        if pending and sum(each.nbytes for each in pending.values()) + values.nbytes > SHARD_BYTES:
            flush()
        pending[name] = values
        total += values.nbytes
    flush()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / f"{number}.safetensors").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")


def write_tensors(path: Path, tensors: dict[str, Array]) -> None:
    """A uint16 array is written as bfloat16. Raises `OSError`, as when the disk is full."""
    from safetensors import SafetensorError, TensorSpec, serialize_file  # A load should not pay for it.

    arrays = {name: np.asarray(values, order="C") for name, values in tensors.items()}  # Keeps the pointers valid.
    type_names = {np.dtype(kind): TYPE_NAMES[dtype] for dtype, kind in TYPES.items()}
    specs = {
        name: TensorSpec(
            dtype=type_names[array.dtype], shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes
        )
        for name, array in arrays.items()
    }
    # The library renames a private temporary file into place, so the umask's permissions are put back afterwards.
    path.touch()
    mode = stat.S_IMODE(path.stat().st_mode)
    try:
        serialize_file(specs, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise _os_error(error, path) from error
    with suppress(OSError):  # File systems such as exFAT have no permissions.
        path.chmod(mode)


def _os_error(error: Exception, path: Path) -> OSError:
    """The library gives the errno only inside its message."""
    if found := re.search(r"\(os error (\d+)\)", str(error)):
        number = int(found[1])
        return OSError(number, os.strerror(number), str(path))
    return OSError(errno.EIO, str(error), str(path))
