"""What the benchmark times: chatui's engines and their peers, all doing the same work."""

import random
import time
from collections.abc import Sequence
from typing import Protocol

from chatui.engines.core.contract import Wanted
from chatui.kernels.layouts import Floats


class Feedable(Protocol):
    @property
    def chunk_tokens(self) -> int: ...

    def feed(self, ids: Sequence[int], wanted: Wanted) -> Floats: ...

    def rewind(self, length: int) -> int: ...


class Contender(Protocol):
    name: str

    def warm_up(self) -> None:
        """Pages in the weights, and builds whatever is built lazily."""

    def time_prefill(self, ids: Sequence[int]) -> float:
        """Seconds from an empty cache to the next token's logits."""

    def time_decode(self, prefix: Sequence[int], steps: int) -> float:
        """Seconds for `steps` tokens after the prefix, whose own time does not count."""


class EngineContender:
    def __init__(self, name: str, engine: Feedable) -> None:
        self.name, self.engine = name, engine
        self._held: Sequence[int] = ()

    def warm_up(self) -> None:
        self.time_decode(range(8), 2)

    def time_prefill(self, ids: Sequence[int]) -> float:
        self.engine.rewind(0)
        self._held = ()
        began = time.perf_counter()
        self._fill(ids)
        return time.perf_counter() - began

    def time_decode(self, prefix: Sequence[int], steps: int) -> float:
        self.hold(prefix)
        draws, token = random.Random(0), prefix[-1]
        began = time.perf_counter()
        for _ in range(steps):
            logits = self.engine.feed([token], "last")[0]
            # Greedy text may run in circles, and so keep its experts in the CPU's cache.
            token = (int(logits.argmax()) + draws.randrange(len(logits))) % len(logits)
        return time.perf_counter() - began

    def hold(self, prefix: Sequence[int]) -> None:
        """Leave exactly `prefix` in the cache, without processing it again if it is there."""
        if self._held != prefix or self.engine.rewind(len(prefix)) != len(prefix):
            self.engine.rewind(0)
            self._fill(prefix)
            self._held = prefix

    def _fill(self, ids: Sequence[int]) -> None:
        chunk = self.engine.chunk_tokens
        for start in range(0, len(ids), chunk):
            self.engine.feed(ids[start : start + chunk], "last" if start + chunk >= len(ids) else "none")
