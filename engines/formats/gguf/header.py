"""Reads a GGUF header. The `gguf` package takes seconds over a large vocabulary, and trusts the sizes it finds."""

import math
import mmap
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import damaged
from chatui.engines.formats.gguf.blocks import FLOAT_TYPES, BlockType
from chatui.engines.formats.gguf.files import shards
from chatui.engines.formats.gguf.metadata import Cursor
from chatui.engines.formats.gguf.rare_blocks import ALL_TYPES
from chatui.engines.formats.lazy_tensor import Shape
from chatui.engines.formats.safetensors import StoredTensor, unreadable
from chatui.kernels.layouts import round_up


class Tensor(Struct, frozen=True):
    """`stored` is its floats, or its rows of blocks as bytes."""

    shape: Shape
    blocks: BlockType | None
    stored: StoredTensor


class Header(Struct, frozen=True):
    files: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    unknown_types: frozenset[int] = frozenset()
    """The tensors of these GGUF types are left out."""


def read_gguf(path: Path) -> Header:
    """The header of a whole model, given its only file or any of its shards."""
    files = shards(path)
    if missing := [file.name for file in files if not file.exists()]:
        raise ChatuiError(f"{path} is split in {len(files)} and lacks {', '.join(missing[:3])}. Download every part.")
    headers = [_read_file(file) for file in files]
    metadata = headers[0].metadata
    tensors = {name: tensor for shard in headers for name, tensor in shard.tensors.items()}
    if isinstance(count := metadata.get("split.count"), int) and count not in (0, len(files)):
        raise ChatuiError(
            f"{path} is one of {count} parts. Keep them together, named NAME-00001-of-{count:05}.gguf on."
        )
    return Header(tuple(files), metadata, tensors, frozenset().union(*(shard.unknown_types for shard in headers)))


def _read_file(path: Path) -> Header:
    try:
        return _parse_file(path)
    except OSError as error:
        raise unreadable(path, error) from error


def _parse_file(path: Path) -> Header:
    size = path.stat().st_size
    if size == 0:
        raise damaged(path, "it is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        cursor = Cursor(data, path)
        metadata, listed = cursor.read_keys(), [_read_tensor(cursor) for _ in range(cursor.tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise damaged(path, "its alignment is not a positive number")
    start, tensors = round_up(cursor.at, alignment), {}
    for tensor in (one for one in listed if isinstance(one, Tensor)):
        stored = replace(tensor.stored, offset=start + tensor.stored.offset)
        if (end := stored.offset + stored.nbytes) > size:
            raise damaged(path, f"it is cut short: {stored.name} ends at byte {end:,} of {size:,}")
        tensors[stored.name] = replace(tensor, stored=stored)
    return Header((path,), metadata, tensors, frozenset(one for one in listed if isinstance(one, int)))


def _read_tensor(cursor: Cursor) -> Tensor | int:
    """Or its GGUF type, if that is unknown."""
    name, (rank,) = cursor.string(), cursor.numbers("I")
    if not 1 <= rank <= 4:
        raise damaged(cursor.path, f"{name:.60} has {rank} dimensions")
    *sizes, kind, offset = cursor.numbers("Q" * rank + "IQ")
    shape = tuple(reversed(sizes))
    if 0 in shape:
        raise damaged(cursor.path, f"{name:.60} is empty")
    if kind in FLOAT_TYPES:
        return Tensor(shape, None, StoredTensor(cursor.path, name, FLOAT_TYPES[kind], shape, offset))
    if (blocks := ALL_TYPES.get(kind)) is None:
        return int(kind)
    if shape[-1] % blocks.weights != 0:
        raise damaged(cursor.path, f"the rows of {name:.60} are not whole {blocks.name} blocks")
    rows = math.prod(shape[:-1]), shape[-1] // blocks.weights * blocks.size
    return Tensor(shape, blocks, StoredTensor(cursor.path, name, "U8", rows, offset))
