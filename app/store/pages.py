"""The table rows in a damaged SQLite file, read page by page (https://www.sqlite.org/fileformat2.html).

SQLite reaches a row through the schema and the pages above it, so one bad page can hide a whole table. Its own
recovery extension is not part of Python's `sqlite3`.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_HEADER_BYTES = 100
_DEFAULT_PAGE_BYTES = 4096
_TABLE_LEAF = 0x0D
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}
_CONSTANTS = {0: None, 8: 0, 9: 1}
_FLOAT = 7
_FIRST_BLOB = 12

Column = int | float | bytes | None


class Row(NamedTuple):
    """Texts and blobs are both bytes. Where a page of a long row is lost, they hold zeros."""

    rowid: int
    columns: list[Column]


class _Cell(NamedTuple):
    rowid: int
    size: int
    local: bytes
    overflow: int


def read_rows(image: bytes) -> Iterator[Row]:
    file = _File(image)
    for cell in file.cells:
        try:
            yield Row(cell.rowid, _columns(file.payload(cell)))
        except (IndexError, ValueError, struct.error):
            continue


class _File:
    def __init__(self, image: bytes) -> None:
        self._image = image
        self._page_bytes = _page_bytes(image)
        self._page_count = -(-len(image) // self._page_bytes)
        self.cells = [cell for number in range(1, self._page_count + 1) for cell in self._cells_of(number)]
        self._orphans: list[list[int]] | None = None

    def payload(self, cell: _Cell) -> bytes:
        needed = -(-(cell.size - len(cell.local)) // (self._page_bytes - 4))
        chain = self._chain(cell.overflow)[:needed]
        if len(chain) < needed:
            chain = self._skip_lost_page(chain, needed)
        rest = b"".join(self._page(number)[4:] for number in chain)
        return (cell.local + rest)[: cell.size]

    def _page(self, number: int) -> bytes:
        """Page 0 stands for a lost one."""
        start = (number - 1) * self._page_bytes
        page = self._image[start : start + self._page_bytes] if number else b""
        return page.ljust(self._page_bytes, b"\0")

    def _cells_of(self, number: int) -> Iterator[_Cell]:
        page, start = self._page(number), _HEADER_BYTES if number == 1 else 0
        if page[start] != _TABLE_LEAF:
            return
        count = int.from_bytes(page[start + 3 : start + 5])
        for pointer in range(start + 8, min(start + 8 + 2 * count, len(page)), 2):
            try:
                size, at = _varint(page, int.from_bytes(page[pointer : pointer + 2]))
                rowid, at = _varint(page, at)
            except IndexError:
                continue
            end = at + self._local_bytes(size)
            if size <= len(self._image) and end <= len(page):
                overflow = int.from_bytes(page[end : end + 4]) if end - at < size else 0
                yield _Cell(rowid, size, page[at:end], overflow)

    def _local_bytes(self, size: int) -> int:
        """How much of a row stays on its leaf, by the file format's rule."""
        max_local, min_local = self._page_bytes - 35, (self._page_bytes - 12) * 32 // 255 - 23
        if size <= max_local:
            return size
        local = min_local + (size - min_local) % (self._page_bytes - 4)
        return local if local <= max_local else min_local

    def _next(self, number: int) -> int | None:
        """The overflow page after this one, 0 after the last, and `None` if this is no overflow page."""
        page = self._page(number)
        following = int.from_bytes(page[:4])
        return following if following <= self._page_count + 1 and page.strip(b"\0") else None

    def _chain(self, number: int) -> list[int]:
        chain: dict[int, None] = {}
        while number and number not in chain and (following := self._next(number)) is not None:
            chain[number] = None
            number = following
        return list(chain)

    def _skip_lost_page(self, start: list[int], needed: int) -> list[int]:
        """A lost page held the pointer to the next. The rest is the only orphan chain of the right length, if any."""
        if self._orphans is None:
            self._orphans = self._orphan_chains()
        missing = needed - len(start)
        fitting = [chain for chain in self._orphans if len(chain) == missing - 1]
        return [*start, 0, *fitting[0]] if len(fitting) == 1 else start + [0] * missing

    def _orphan_chains(self) -> list[list[int]]:
        following = {number: self._next(number) for number in range(2, self._page_count + 1)}
        reached = {*following.values(), *(cell.overflow for cell in self.cells)}
        first_free = int.from_bytes(self._image[32:36])
        heads = [number for number, after in following.items() if after is not None and number not in reached]
        return [self._chain(number) for number in heads if number != first_free]


def _page_bytes(image: bytes) -> int:
    if not image.startswith(b"SQLite format 3\0"):
        return _DEFAULT_PAGE_BYTES
    written = int.from_bytes(image[16:18])
    if written == 1:
        return 65536
    return written if written >= 512 and written.bit_count() == 1 else _DEFAULT_PAGE_BYTES


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at `at`, and the offset after it."""
    value = 0
    for offset in range(at, at + 8):
        value = (value << 7) | (data[offset] & 0x7F)
        if data[offset] < 0x80:
            return value, offset + 1
    return (value << 8) | data[at + 8], at + 9


def _columns(payload: bytes) -> list[Column]:
    header_end, at = _varint(payload, 0)
    columns: list[Column] = []
    start = header_end
    while at < header_end:
        kind, at = _varint(payload, at)
        if kind in _CONSTANTS:
            columns.append(_CONSTANTS[kind])
        elif kind in _INTEGER_BYTES:
            columns.append(int.from_bytes(payload[start : start + _INTEGER_BYTES[kind]], signed=True))
            start += _INTEGER_BYTES[kind]
        elif kind == _FLOAT:
            columns.append(struct.unpack_from(">d", payload, start)[0])
            start += 8
        elif kind >= _FIRST_BLOB:
            length = (kind - _FIRST_BLOB) // 2
            columns.append(payload[start : start + length])
            start += length
        else:
            raise ValueError("reserved column type")
    if start != len(payload):
        raise ValueError("the columns do not fill the row")
    return columns
