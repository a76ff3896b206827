"""Pictures in a step: their embeddings in place of their tokens', and M-RoPE's positions."""

from collections.abc import Iterator, Sequence

import numpy as np

from chatui.engines.core.contract import Feed
from chatui.engines.core.pictures import PictureSpan
from chatui.engines.models.decoder import Decoder
from chatui.engines.models.rope import RopeCache
from chatui.kernels.layouts import Floats
from chatui.kernels.ops import Buffer, Chunk, Ops


class PicturePrefill:
    """The prefill step for feeds that hold a picture's tokens. It is recorded when the first one comes."""

    def __init__(self, ops: Ops, decoder: Decoder, gathered: Buffer) -> None:
        self._ops, self._decoder, self._gathered = ops, decoder, gathered
        self._is_text = ops.buffer(1)
        self._levels: list[Buffer] = []

    def run(self, feeds: Sequence[Feed], chunks: Sequence[Chunk]) -> None:
        parts = list(_parts(feeds))
        count, (levels, width) = sum(chunk.tokens for chunk in chunks), parts[0][1].shape[1:]
        if not self._levels:
            self._levels = [self._ops.buffer(width) for _ in range(levels)]
            self._step = self._ops.record(self._forward)
        is_text, values = np.ones((count, 1), np.float32), np.zeros((levels, count, width), np.float32)
        for rows, embeddings in parts:
            is_text[rows], values[:, rows] = 0, embeddings.swapaxes(0, 1)
        for buffer, content in zip([self._is_text, *self._levels], [is_text, *values], strict=True):
            self._ops.write(buffer, content)
        self._step.run(chunks)

    def _forward(self) -> None:
        ops, hidden = self._ops, self._decoder.hidden

        def put_pictures(level: int) -> None:
            if level == 0:
                ops.gate(hidden, self._is_text, hidden, "identity")
            if level < len(self._levels):
                ops.add(hidden, self._levels[level])

        self._decoder.forward(ops, put_pictures)
        ops.gather(self._gathered, hidden)


def _parts(feeds: Sequence[Feed]) -> Iterator[tuple[np.ndarray, Floats]]:
    """For each picture in the step: its rows there, and their embeddings."""
    first_row = 0
    for sequence, ids, _ in feeds:
        for picture in sequence.pictures:
            offsets = np.array(picture.positions) - len(sequence.ids)
            if (is_fed := (offsets >= 0) & (offsets < len(ids))).any():
                yield first_row + offsets[is_fed], picture.embeddings()[is_fed]
        first_row += len(ids)


def mrope_rows(cache: RopeCache, pictures: Sequence[PictureSpan], start: int, count: int) -> Iterator[Floats]:
    """A picture's tokens are placed by row and column, so it takes up only as many positions as its longer side."""
    end, shift = start + count, 0
    for picture in pictures:
        assert picture.grid
        first, past = picture.positions[0], picture.positions[-1] + 1
        if start < min(first, end):
            yield from cache.rows(start + shift, min(first, end) - start, False)
        if max(start, first) < min(past, end):
            row, column = np.divmod(np.arange(max(start, first), min(past, end)) - first, picture.grid[1])
            places = first + shift + np.stack([np.zeros_like(row), row, column], axis=1).astype(np.float32)
            yield cache.rope.table_at(places[:, _axes(len(cache.rope.frequencies), picture.mrope_section)])
        start, shift = max(start, past), shift + max(picture.grid) - len(picture.positions)
    if start < end:
        yield from cache.rows(start + shift, end - start, False)


def _axes(frequencies: int, section: Sequence[int]) -> list[int]:
    """The frequencies take time, row and column in turn. When a section is used up, time takes its turns."""
    return [index % 3 if index < 3 * section[index % 3] else 0 for index in range(frequencies)]
