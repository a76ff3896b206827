"""The native engine: a `BatchEngine` over a paged cache, and an `Engine` over one sequence of its own."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import NDArray

from chatui.engines.backends.native.cache_memory import CacheMemory
from chatui.engines.backends.native.forward_pass import ForwardPass
from chatui.engines.backends.native.paged_cache import PROMPT_TAIL, PagedCache, PagedSequence
from chatui.engines.backends.native.sequence_arrays import from_arrays, to_arrays
from chatui.engines.core.contract import CachedSequence, EngineInfo, Feed, Wanted
from chatui.engines.core.errors import ChatuiError
from chatui.engines.hardware.out_of_memory import is_out_of_memory, release
from chatui.engines.models.allocator import DeviceAllocator
from chatui.engines.models.decoder import Decoder
from chatui.engines.planning.weight_sizes import step_bytes
from chatui.kernels.layouts import Floats
from chatui.kernels.ops import MAX_DECODE_TOKENS, KernelFailure

PREFIX_BUDGET_SHARE = 0.25
MAX_PREFIX_BUDGET = 4_000_000_000


class NativeEngine:
    def __init__(
        self,
        decoder: Decoder,
        allocator: DeviceAllocator,
        memory: CacheMemory,
        info: EngineInfo,
        state_key: str,
        chunk_tokens: int,
    ) -> None:
        ops = self.ops = allocator.ops
        self.info, self.state_key, self.chunk_tokens = info, state_key, chunk_tokens
        self.cache = PagedCache(memory)
        self.max_outputs = min(max(MAX_DECODE_TOKENS, info.parallel), ops.capacity)
        self.draft_tokens = min(MAX_DECODE_TOKENS, ops.capacity) - 1
        self.has_mtp = decoder.mtp is not None
        self.prompt_tail = PROMPT_TAIL if self.cache.is_recurrent else 0
        self.prefix_budget = min(int(memory.budget * PREFIX_BUDGET_SHARE), MAX_PREFIX_BUDGET)
        switches = [rope.original_context for rope in allocator.rope_tables if rope.long_frequencies]
        self.long_rope_after = min(switches, default=sys.maxsize)
        is_int8 = info.kv_cache == "int8"
        self.step_bytes = partial(step_bytes, decoder.arch, allocator.matrix_bytes, info.bf16, int8=is_int8)
        self._forward = ForwardPass(decoder, allocator, self.max_outputs)
        self.sequence = self.new_sequence()
        """The one that `feed` and `rewind` act on, for benchmarks and checks."""

    @property
    def cache_bytes(self) -> int:
        """What all sequences hold now."""
        return self.cache.memory.used_bytes

    def new_sequence(self, long_rope: bool = False) -> CachedSequence:
        return self.cache.new_sequence(long_rope)

    def reusable(self, sequence: CachedSequence, length: int) -> int:
        return self.cache.reusable(_paged(sequence), length)

    def fork(self, sequence: CachedSequence, length: int) -> CachedSequence:
        return self.cache.fork(_paged(sequence), length)

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        self.cache.truncate(_paged(sequence), length)

    def free(self, sequence: CachedSequence) -> None:
        self.cache.free(_paged(sequence))

    def drop_snapshot(self, sequence: CachedSequence) -> bool:
        return self.cache.drop_snapshot(_paged(sequence))

    def held_bytes(self, sequences: Iterable[CachedSequence]) -> int:
        return self.cache.held_bytes(map(_paged, sequences))

    def reserve(self, sequence: CachedSequence, tokens: int, drafts: int = 0) -> bool:
        if not 0 < tokens <= self.info.context - len(sequence.ids):
            raise ValueError(
                f"cannot feed {tokens} tokens after {len(sequence.ids)} in a context of {self.info.context}"
            )
        return self.cache.reserve(_paged(sequence), tokens, drafts)

    def step(self, feeds: Sequence[Feed]) -> list[Floats]:
        try:
            return self._step(feeds)
        except (MemoryError, RuntimeError, KernelFailure) as error:
            self._explain(error, max(len(feed.sequence.ids) + len(feed.ids) for feed in feeds))
            raise

    def predict(self, sequence: CachedSequence, token: int, ahead: int) -> Floats | None:
        if not self.reserve(sequence, ahead + 1):
            return None
        try:
            return self._forward.predict(_paged(sequence), token, ahead)
        except (MemoryError, RuntimeError, KernelFailure) as error:
            self._explain(error, len(sequence.ids))
            raise

    def save_state(self, sequence: CachedSequence) -> Iterator[tuple[str, NDArray[np.uint8]]]:
        return to_arrays(self.cache, _paged(sequence))

    def load_state(self, state: Mapping[str, NDArray[np.uint8]], ids: list[int]) -> CachedSequence | None:
        return from_arrays(self.cache, state, ids)

    def close(self) -> None:
        vars(self).pop("_forward", None)
        for pool in self.cache.pools.values():
            pool.layers.clear()
        self.ops.close()
        release(self.info.device)

    @property
    def length(self) -> int:
        return len(self.sequence.ids)

    def feed(self, ids: Sequence[int], wanted: Wanted) -> Floats:
        end = self.length + len(ids)
        if not ids or end > self.info.context:
            raise ValueError(f"cannot feed {len(ids)} tokens after {self.length} in a context of {self.info.context}")
        if max(ids) >= self.info.vocab_size:
            raise ChatuiError(
                f"The tokenizer gave token {max(ids)}, but the model knows only {self.info.vocab_size}. "
                "Use the tokenizer that the model was trained with."
            )
        try:
            return self.compute(ids, wanted)
        except (MemoryError, RuntimeError, KernelFailure) as error:
            self._explain(error, end)
            raise

    def compute(self, ids: Sequence[int], wanted: Wanted) -> Floats:
        """`feed` without its checks, and with the device's own errors."""
        if wanted == "all" or (wanted == "last" and len(ids) == 1):
            return self._decode(ids)
        # Only the last chunk tells a prompt's length, so LongRoPE does not switch back before it.
        if wanted == "last" or not self.sequence.long_rope:
            self._switch_rope_for(self.length + len(ids))
        if wanted == "none":
            self.sequence.prompt_length = sys.maxsize
            return self._prefill(ids, outputs=0)
        self.sequence.prompt_length = self.length + len(ids)
        if self.prompt_tail and len(ids) > self.prompt_tail:
            self._prefill(ids[: -self.prompt_tail], outputs=0)
            ids = ids[-self.prompt_tail :]
        return self._prefill(ids, outputs=1)

    def rewind(self, length: int) -> int:
        self.truncate(self.sequence, max(0, length))
        self.sequence.prompt_length = 0
        return self.length

    def _prefill(self, ids: Sequence[int], outputs: int) -> Floats:
        while len(ids) > self.chunk_tokens:
            self._append(ids[: self.chunk_tokens], outputs=0)
            ids = ids[self.chunk_tokens :]
        return self._append(ids, outputs)

    def _decode(self, ids: Sequence[int]) -> Floats:
        pieces: list[Floats] = []
        while True:
            self._switch_rope_for(self.length + 1)
            count = min(len(ids), self.max_outputs)
            if not self.sequence.long_rope:  # A step must not cross LongRoPE's switch.
                count = min(count, self.long_rope_after - self.length)
            logits, ids = self._append(ids[:count], count), ids[count:]
            if not ids:
                return np.concatenate([*pieces, logits]) if pieces else logits
            pieces.append(logits.copy())

    def _switch_rope_for(self, length: int) -> None:
        """LongRoPE switches frequencies past the original context, so the KV cache is then rebuilt."""
        if (long_rope := length > self.long_rope_after) != self.sequence.long_rope:
            held = self.sequence.ids
            self.free(self.sequence)
            self.sequence = self.new_sequence(long_rope)
            if held:
                self._prefill(held, outputs=0)

    def _append(self, ids: Sequence[int], outputs: int) -> Floats:
        while not self.reserve(self.sequence, len(ids)):
            if not self.drop_snapshot(self.sequence):
                raise MemoryError("the KV cache cannot grow")
        return self._step([Feed(self.sequence, ids, outputs)])[0]

    def _step(self, feeds: Sequence[Feed]) -> list[Floats]:
        logits, results = self._forward.run(feeds), []
        for sequence, ids, outputs in feeds:
            self.cache.advance(_paged(sequence), ids)
            results.append(logits[:outputs])
            logits = logits[outputs:]
        return results

    def _explain(self, error: Exception, length: int) -> None:
        """Raises a `ChatuiError` if the user can act on this error."""
        if is_out_of_memory(error):
            raise ChatuiError(
                f"{self.info.device} ran out of memory at {length:,} tokens. Close other programs "
                "that use it and try again, or load the model with a smaller --context or --quant int4."
            ) from error
        if isinstance(error, KernelFailure):
            raise ChatuiError(f"A Triton kernel failed ({error}). Start again with CHATUI_KERNELS=torch.") from error


def _paged(sequence: CachedSequence) -> PagedSequence:
    return cast(PagedSequence, sequence)
