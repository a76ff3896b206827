"""A decoder's recorded steps, run over the feeds of any sequences."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import cast

import numpy as np

from chatui.engines.backends.native.cache_memory import STATE
from chatui.engines.backends.native.paged_cache import PagedSequence
from chatui.engines.backends.native.pictures import PicturePrefill, mrope_rows
from chatui.engines.core.contract import CachedSequence, Feed
from chatui.engines.core.pictures import bidirectional_at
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
        self._picture_prefill = cache(partial(PicturePrefill, ops, decoder, gathered))
        self._mtp = decoder.mtp
        if mtp := decoder.mtp:
            # Other sequences may not have read their logits yet, so drafts have a buffer of their own.
            draft_logits = self._draft_logits = ops.float_buffer(1, decoder.arch.vocabulary)
            self._predict = ops.record(lambda: mtp.forward(ops, draft_logits))

    def run(self, feeds: Sequence[Feed]) -> Floats:
        """The logits of all their outputs, in order."""
        ids = [token for feed in feeds for token in feed.ids]
        outputs = sum(feed.outputs for feed in feeds)
        if outputs > self._max_outputs:
            raise ValueError(f"a step has at most {self._max_outputs} outputs, not {outputs}")
        has_picture = min(ids) < 0
        # A picture's tokens count as token 0, the pad token, which Gemma 4 looks up in its per-layer embeddings.
        self._ops.set_tokens([max(token, 0) for token in ids] if has_picture else ids)
        chunks = [_chunk(cast(PagedSequence, feed.sequence), len(feed.ids), feed.outputs) for feed in feeds]
        self._write_rope_tables(chunks, [feed.sequence for feed in feeds])
        if outputs == len(ids) and not has_picture:
            self._decode.run(chunks)
        else:
            if has_picture:
                self._picture_prefill().run(feeds, chunks)
            else:
                self._prefill.run(chunks)
            if outputs:
                self._head.run([Chunk(outputs)])
        return self._ops.read(self._logits, outputs)

    def predict(self, sequence: PagedSequence, token: int, ahead: int) -> Floats:
        """The MTP head's logits. It writes its own layer's KV cache past the sequence's end, and nothing else."""
        assert self._mtp
        chunk = _chunk(sequence, 1, 1)._replace(position=len(sequence.ids) + ahead)
        if ahead == 0:
            hidden = self._mtp.last_hidden.save(chunk.state_slot).view(np.float32)
            self._ops.write(self._mtp.previous, hidden[None])
        self._ops.set_tokens([token])
        self._write_rope_tables([chunk], [sequence])
        self._predict.run([chunk])
        logits: Floats = self._ops.read(self._draft_logits, 1)[0]
        return logits

    def _write_rope_tables(self, chunks: Sequence[Chunk], sequences: Sequence[CachedSequence]) -> None:
        for rope, table in self._rope_tables:
            pairs = zip(chunks, sequences, strict=True)
            pieces = [piece for chunk, sequence in pairs for piece in _rope_rows(rope, chunk, sequence)]
            self._ops.write(table, pieces[0] if len(pieces) == 1 else np.concatenate(pieces))


def _rope_rows(rope: RopeCache, chunk: Chunk, sequence: CachedSequence) -> Iterator[Floats]:
    if sequence.pictures and sequence.pictures[0].grid:
        return mrope_rows(rope, sequence.pictures, chunk.position, chunk.tokens)
    return rope.rows(chunk.position, chunk.tokens, sequence.long_rope)


def _chunk(sequence: PagedSequence, tokens: int, outputs: int) -> Chunk:
    page_tables = dict(sequence.tables)
    (slot,) = page_tables.pop(STATE, [0])
    position = len(sequence.ids)
    picture = bidirectional_at(sequence.pictures, position)
    bidirectional = picture.bidirectional if picture else "none"
    return Chunk(tokens, position, page_tables, slot, outputs, sequence.draft_slots, bidirectional)
