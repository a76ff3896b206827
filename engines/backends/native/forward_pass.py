"""A decoder's recorded steps, run over the feeds of any sequences."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from chatui.engines.backends.native.cache_memory import STATE
from chatui.engines.backends.native.paged_cache import PagedSequence
from chatui.engines.core.contract import Feed
from chatui.engines.models.allocator import DeviceAllocator
from chatui.engines.models.decoder import Decoder
from chatui.engines.models.rope import RopeCache
from chatui.kernels.layouts import Floats
from chatui.kernels.ops import Chunk


class ForwardPass:
    def __init__(self, decoder: Decoder, allocator: DeviceAllocator, max_outputs: int) -> None:
        ops = self._ops = allocator.ops
        self._max_outputs = max_outputs
        self._rope_tables = [(RopeCache(rope), table) for rope, table in allocator.rope_tables.items()]
        logits = self._logits = ops.float_buffer(max_outputs, decoder.arch.vocabulary)
        gathered = ops.buffer(decoder.arch.hidden)

        def decode() -> None:
            decoder.forward(ops)
            decoder.head.forward(ops, decoder.hidden, logits)

        def prefill() -> None:
            decoder.forward(ops)
            ops.gather(gathered, decoder.hidden)

        self._decode, self._prefill = ops.record(decode), ops.record(prefill)
        self._head = ops.record(lambda: decoder.head.forward(ops, gathered, logits))

    def run(self, feeds: Sequence[Feed]) -> Floats:
        """The logits of all their outputs, in order."""
        ids = [token for feed in feeds for token in feed.ids]
        outputs = sum(feed.outputs for feed in feeds)
        if outputs > self._max_outputs:
            raise ValueError(f"a step has at most {self._max_outputs} outputs, not {outputs}")
        self._ops.set_tokens(ids)
        for cache, table in self._rope_tables:
            pieces = [
                piece
                for feed in feeds
                for piece in cache.rows(len(feed.sequence.ids), len(feed.ids), feed.sequence.long_rope)
            ]
            self._ops.write(table, pieces[0] if len(pieces) == 1 else np.concatenate(pieces))
        chunks = [_chunk(feed) for feed in feeds]
        if outputs == len(ids):
            self._decode.run(chunks)
        else:
            self._prefill.run(chunks)
            if outputs:
                self._head.run([Chunk(outputs)])
        return self._ops.read(self._logits, outputs)


def _chunk(feed: Feed) -> Chunk:
    page_tables = dict(cast(PagedSequence, feed.sequence).tables)
    (slot,) = page_tables.pop(STATE, [0])
    return Chunk(len(feed.ids), len(feed.sequence.ids), page_tables, slot, feed.outputs)
