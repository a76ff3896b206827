"""A user's own torch module behind the engine contract."""

import gc
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chatui.engines.backends.custom_code.caller import Caller
from chatui.engines.core.contract import EngineInfo, Wanted
from chatui.engines.core.errors import ChatuiError
from chatui.engines.hardware.out_of_memory import release

# What a model's cache handled correctly in the probe: several new tokens at once, one at a time, or nothing.
CacheUse = Literal["chunks", "steps", "none"]
_PROBE = [1, 5, 2, 7, 3, 4]


def probe_cache(caller: Caller, exact: bool) -> CacheUse:
    """A cache that needs positions passed in, or masks a chunk wrongly, gives other logits and no error."""
    expected, cache = caller([_PROBE])
    tolerance = 1e-4 if exact else 3e-2

    def agrees(*pieces: slice) -> bool:
        logits, cache = expected, None
        try:
            for piece in pieces:
                logits, cache = caller([_PROBE[piece]], cache)
        except ChatuiError:
            return False
        return bool((logits[-1] - expected[-1]).abs().max() <= tolerance * expected[-1].abs().max())

    if cache is None or not agrees(slice(0, 4), slice(4, 5), slice(5, 6)):
        return "none"
    return "chunks" if agrees(slice(0, 3), slice(3, 6)) else "steps"


class CustomCodeEngine:
    """Without a cache, the model reads the last `window` tokens again for every new one."""

    draft_tokens = 0

    def __init__(self, caller: Caller, info: EngineInfo, cache_use: CacheUse, window: int) -> None:
        self.info, self._window, self._cache_use = info, window, cache_use
        self.chunk_tokens = 128 if info.device == "cpu" else 1024
        self._caller = caller
        self._cache: Any = None
        self._cached = 0
        self._ids: list[int] = []

    def feed(self, ids: Sequence[int], wanted: Wanted) -> NDArray[np.float32]:
        rows = {"none": 0, "last": 1, "all": len(ids)}[wanted]
        self._ids.extend(ids)
        end = len(self._ids)
        if not rows and self._cache_use != "chunks":
            return np.empty((0, self.info.vocab_size), np.float32)
        logits = self._logits(end, max(rows, 1))
        if rows > 1 and (len(logits) < rows or end > self._window):
            logits = torch.cat([self._logits(stop, 1)[-1:] for stop in range(end - rows + 1, end + 1)])
        return np.asarray(logits[len(logits) - rows :].float().cpu().numpy(), np.float32)

    def rewind(self, length: int) -> int:
        if length < self._cached:  # A cache of unknown structure cannot be truncated.
            self._cache, self._cached = None, 0
            length = 0
        del self._ids[length:]
        return len(self._ids)

    def close(self) -> None:
        self._cache = None
        self._caller.forward.close()
        gc.collect()  # Modules form reference cycles.
        release(self.info.device)

    def _logits(self, end: int, keep: int) -> Tensor:
        if self._cache_use == "none":
            return self._caller([self._ids[max(0, end - self._window) : end]], keep=keep)[0]
        can_extend = end - self._cached == 1 or (self._cache_use == "chunks" and end > self._cached)
        start, cache = (self._cached, self._cache) if can_extend else (0, None)
        self._cache, self._cached = None, 0  # After a failure, nothing that it holds is trusted.
        logits, self._cache = self._caller([self._ids[start:end]], cache, keep)
        self._cached = end
        return logits
