"""The keys and values at the start of a GGUF file. No size is trusted before it is checked against the data."""

import mmap
import struct
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import damaged

MAX_HEADER_BYTES = 1 << 28
MAX_ITEMS = 1 << 16
"""Keys, or tensors, in one file."""
MAX_ARRAY_LENGTH = 1 << 22
# By `gguf_type`, the `struct` format of a number.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, eq=False, repr=False)
class Strings:
    """An array of strings, each decoded only if it is needed. A load looks at a few tokens of a vocabulary."""

    data: bytes
    offsets: list[int]
    """Where each string's length starts in `data`, and then the end of the last."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> str:
        return self.data[self.offsets[index] + _LENGTH.size : self.offsets[index + 1]].decode(errors="replace")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def indices_of(self, text: str) -> Iterator[int]:
        encoded = text.encode()
        stored, offset = _LENGTH.pack(len(encoded)) + encoded, -1
        while (offset := self.data.find(stored, offset + 1)) >= 0:
            index = bisect_left(self.offsets, offset)
            if self.offsets[index] == offset:  # Otherwise these bytes only lie inside other strings.
                yield index


class Cursor:
    """Reads a header from front to back. After construction it is at the first key."""

    def __init__(self, data: bytes | mmap.mmap, path: Path) -> None:
        self.path, self.at = path, 0
        self._data, self._end = data, min(len(data), MAX_HEADER_BYTES)
        if data[:4] != b"GGUF":
            raise damaged(path, "it does not start as a GGUF file does")
        _, version, self.tensor_count, self._key_count = self.numbers("IIQQ")
        if version not in (2, 3):
            raise ChatuiError(f"{path} is not little-endian GGUF of version 2 or 3. Download a current file.")
        if max(self.tensor_count, self._key_count) > MAX_ITEMS:
            raise damaged(path, f"its header claims {self.tensor_count:,} tensors and {self._key_count:,} keys")

    def read_keys(self, until: str | None = None) -> dict[str, Any]:
        """All the keys, or those before the first that starts with `until`."""
        values = {}
        for _ in range(self._key_count):
            key = self.string()
            if until and key.startswith(until):
                break
            values[key] = self._value(*self.numbers("I"))
        return values

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def string(self) -> str:
        return self._take(*self.numbers("Q")).decode(errors="replace")

    def _take(self, size: int) -> bytes:
        if self.at + size > self._end:
            raise damaged(self.path, f"its header is cut short, or has an impossible size near byte {self.at:,}")
        self.at += size
        return self._data[self.at - size : self.at]

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self.string()
        item, count = self.numbers("IQ") if kind == _ARRAY else (None, 0)
        if count > MAX_ARRAY_LENGTH or (item != _STRING and item not in _NUMBERS):
            raise damaged(self.path, f"its header has an impossible value near byte {self.at:,}")
        return list(self.numbers(f"{count}{_NUMBERS[item]}")) if item in _NUMBERS else self._strings(count)

    def _strings(self, count: int) -> Strings:
        data, unpack, start = self._data, _LENGTH.unpack_from, self.at
        size, offsets = 0, [0]
        try:
            for _ in range(count):
                size += 8 + unpack(data, start + size)[0]
                offsets.append(size)
        except (struct.error, OverflowError):
            size = self._end + 1
        return Strings(self._take(size), offsets)


def leading_keys(data: bytes, path: Path) -> dict[str, Any]:
    """The keys that describe the model, from the first bytes of its file. The vocabulary after them is megabytes."""
    return Cursor(data, path).read_keys(until="tokenizer.")
