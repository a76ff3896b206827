"""The engine contract over a decoder's recorded steps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from chatui.engines.contract import EngineInfo, Wanted
from chatui.engines.errors import ChatuiError
from chatui.engines.native.decoder import Decoder
from chatui.engines.native.parts import Workshop
from chatui.kernels.layouts import Floats

LOGIT_ROWS = 12


class NativeEngine:
    draft_tokens = LOGIT_ROWS - 1

    def __init__(self, decoder: Decoder, workshop: Workshop, info: EngineInfo, state_key: str) -> None:
        ops = self.ops = workshop.ops
        self.info, self.state_key, self.chunk_tokens = info, state_key, ops.capacity
        self.length = 0
        self._caches = workshop.caches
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

    def feed(self, ids: Sequence[int], wanted: Wanted) -> Floats:
        if not ids or self.length + len(ids) > self.info.context:
            raise ValueError(f"cannot feed {len(ids)} tokens after {self.length} in a context of {self.info.context}")
        if max(ids) >= self.info.vocab_size:
            raise ChatuiError(
                f"The tokenizer gave token {max(ids)}, but the model knows only {self.info.vocab_size}. "
                "Use the tokenizer that the model was trained with."
            )
        if wanted == "all" or (wanted == "last" and len(ids) == 1):
            return self._decode(ids)
        for start in range(0, len(ids), self.chunk_tokens):
            self._advance("prefill", ids[start : start + self.chunk_tokens])
        if wanted == "last":
            self._steps["head"].run(1, 0)
        return self.ops.read(self._logits, int(wanted == "last"))

    def rewind(self, length: int) -> int:
        self.length = max(0, min(length, self.length))
        return self.length

    def save_state(self) -> dict[str, NDArray[np.uint8]]:
        return {f"cache.{index}": cache.save(self.length) for index, cache in enumerate(self._caches)}

    def load_state(self, state: dict[str, NDArray[np.uint8]], length: int) -> None:
        self.length = 0
        if length > self.info.context:
            raise ValueError("the saved state is longer than the context")
        for index, cache in enumerate(self._caches):
            cache.load(state[f"cache.{index}"], length)
        self.length = length

    def close(self) -> None:
        self._steps, self._caches, self._logits = {}, [], None
        self.ops.close()

    def _decode(self, ids: Sequence[int]) -> Floats:
        rows = self._logit_rows
        if len(ids) > rows:
            return np.concatenate([self._decode(ids[at : at + rows]).copy() for at in range(0, len(ids), rows)])
        self._advance("decode", ids)
        return self.ops.read(self._logits, len(ids))

    def _advance(self, step: str, ids: Sequence[int]) -> None:
        self.ops.set_tokens(ids)
        self._steps[step].run(len(ids), self.length)
        self.length += len(ids)
