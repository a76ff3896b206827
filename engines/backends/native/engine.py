"""The native engine: implements the `Engine` protocol by replaying a decoder's recorded steps."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from chatui.engines.backends.native.state_snapshots import StateSnapshots
from chatui.engines.core.contract import EngineInfo, Wanted
from chatui.engines.core.errors import ChatuiError
from chatui.engines.hardware.out_of_memory import is_out_of_memory, release
from chatui.engines.models.allocator import DeviceAllocator
from chatui.engines.models.decoder import Decoder
from chatui.engines.planning.weight_sizes import step_bytes
from chatui.kernels.layouts import Floats
from chatui.kernels.ops import KernelFailure

LOGIT_ROWS = 12
PROMPT_TAIL = 12
"""A snapshot is taken this many tokens before a prompt's end, since the next prompt may render that end differently."""


class NativeEngine:
    def __init__(self, decoder: Decoder, allocator: DeviceAllocator, info: EngineInfo, state_key: str) -> None:
        ops = self.ops = allocator.ops
        self.info, self.state_key, self.chunk_tokens = info, state_key, ops.capacity
        self.draft_tokens = 0 if allocator.states else LOGIT_ROWS - 1
        self.step_bytes = partial(step_bytes, decoder.arch, allocator.matrix_bytes, info.bf16)
        self._ids: list[int] = []
        self._caches = allocator.caches
        self._snapshots = StateSnapshots(ops, allocator.states) if allocator.states else None
        self._longrope_tables, self._is_long = allocator.longrope_tables, False
        self._short_limit = min((rope.original_context for rope in self._longrope_tables), default=info.context)
        self._logit_rows = min(LOGIT_ROWS, ops.capacity)
        logits = self._logits = ops.float_buffer(self._logit_rows, info.vocab_size)

        def head() -> None:
            decoder.head.forward(ops, decoder.hidden, logits)

        def prefill() -> None:
            decoder.forward(ops)
            ops.take_last(decoder.hidden)

        def decode() -> None:
            decoder.forward(ops)
            head()

        self._steps = {"prefill": ops.record(prefill), "head": ops.record(head), "decode": ops.record(decode)}

    @property
    def length(self) -> int:
        return len(self._ids)

    def feed(self, ids: Sequence[int], wanted: Wanted) -> Floats:
        if not ids or self.length + len(ids) > self.info.context:
            raise ValueError(f"cannot feed {len(ids)} tokens after {self.length} in a context of {self.info.context}")
        if max(ids) >= self.info.vocab_size:
            raise ChatuiError(
                f"The tokenizer gave token {max(ids)}, but the model knows only {self.info.vocab_size}. "
                "Use the tokenizer that the model was trained with."
            )
        try:
            return self.compute(ids, wanted)
        except (MemoryError, RuntimeError, KernelFailure) as error:
            if is_out_of_memory(error):
                raise ChatuiError(
                    f"{self.info.device} ran out of memory at {self.length + len(ids):,} tokens. Close other programs "
                    "that use it and try again, or load the model with a smaller --context or --quant int4."
                ) from error
            if isinstance(error, KernelFailure):
                raise ChatuiError(
                    f"A Triton kernel failed ({error}). Start again with CHATUI_KERNELS=torch."
                ) from error
            raise

    def compute(self, ids: Sequence[int], wanted: Wanted) -> Floats:
        """`feed` without its checks, and with the device's own errors."""
        if wanted == "all" or (wanted == "last" and len(ids) == 1):
            return self._decode(ids)
        # Only the last chunk tells a prompt's length, so LongRoPE does not switch back before it.
        if wanted == "last" or not self._is_long:
            self._switch_rope_for(self.length + len(ids))
        turn_end = max(0, len(ids) - PROMPT_TAIL) if self._snapshots and wanted == "last" else 0
        self._prefill(ids[:turn_end])
        self._prefill(ids[turn_end:])
        if wanted == "none":
            return self.ops.read(self._logits, 0)
        self._steps["head"].run(1, 0)
        return self.ops.read(self._logits, 1)

    def rewind(self, length: int) -> int:
        length = max(0, length)
        if self._snapshots and (length < self.length or length == 0):
            length = self._snapshots.restore(length)
        del self._ids[length:]
        return self.length

    def save_state(self) -> dict[str, NDArray[np.uint8]]:
        caches = {f"cache.{index}": cache.save(self.length) for index, cache in enumerate(self._caches)}
        held = {"ids": np.array(self._ids, np.int32).view(np.uint8), "long": np.array([self._is_long], np.uint8)}
        return caches | held | (self._snapshots.save(self.length) if self._snapshots else {})

    def load_state(self, state: dict[str, NDArray[np.uint8]], length: int) -> None:
        self.rewind(0)
        ids, is_long = state["ids"].view(np.int32).tolist(), bool(state["long"][0])
        if length != len(ids):
            raise ValueError("the saved state has another length")
        lacks_long_rope = is_long and not self._longrope_tables
        if length > self.info.context or lacks_long_rope:
            raise ValueError("the saved state does not fit the context")
        for index, cache in enumerate(self._caches):
            cache.load(state[f"cache.{index}"], length)
        if self._snapshots:
            self._snapshots.load(state, length)
        self._write_rope_tables(is_long)
        self._ids = ids

    def close(self) -> None:
        self._steps, self._caches, self._longrope_tables, self._snapshots, self._logits = {}, [], {}, None, None
        self.ops.close()
        release(self.info.device)

    def _prefill(self, ids: Sequence[int]) -> None:
        for start in range(0, len(ids), self.chunk_tokens):
            if self._snapshots:
                self._snapshots.take(self.length)
            self._advance("prefill", ids[start : start + self.chunk_tokens])

    def _decode(self, ids: Sequence[int]) -> Floats:
        pieces: list[Floats] = []
        while True:
            self._switch_rope_for(self.length + 1)
            count = min(len(ids), self._logit_rows)
            if not self._is_long:  # A step must not cross LongRoPE's switch.
                count = min(count, self._short_limit - self.length)
            self._advance("decode", ids[:count])
            logits, ids = self.ops.read(self._logits, count), ids[count:]
            if not ids:
                return np.concatenate([*pieces, logits]) if pieces else logits
            pieces.append(logits.copy())

    def _switch_rope_for(self, length: int) -> None:
        """LongRoPE switches frequencies past the original context, so the KV cache is then rebuilt."""
        if (is_long := length > self._short_limit) != self._is_long:
            held = list(self._ids)
            self.rewind(0)
            self._write_rope_tables(is_long)
            self._prefill(held)

    def _write_rope_tables(self, is_long: bool) -> None:
        for rope, rope_table in self._longrope_tables.items():
            self.ops.write(rope_table, rope.table(self.info.context, is_long))
        self._is_long = is_long

    def _advance(self, step: str, ids: Sequence[int]) -> None:
        self.ops.set_tokens(ids)
        self._steps[step].run(len(ids), self.length)
        self._ids += ids
