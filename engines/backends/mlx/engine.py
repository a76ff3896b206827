"""An mlx-lm model behind the engine contract."""

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import KVCache, make_prompt_cache

from chatui.engines.backends.rewinding import RewindingEngine
from chatui.engines.core.contract import EngineInfo, Wanted
from chatui.engines.core.errors import ChatuiError, summary
from chatui.kernels.layouts import Floats


class MlxEngine(RewindingEngine[dict[int, Any]]):
    """MLX ties its arrays to the thread that made them, and any thread may call an engine. So `thread` runs it."""

    def __init__(self, module: Any, info: EngineInfo, thread: ThreadPoolExecutor) -> None:
        self._module, self.info, self._thread = module, info, thread
        self._cache: list[Any] = make_prompt_cache(module)
        if info.device == "cpu":
            self.chunk_tokens = 32  # MLX's CPU kernels are slow, and a cancel waits for the chunk.
        super().__init__(needs_snapshots=any(type(layer) is not KVCache for layer in self._cache))

    def feed(self, ids: Sequence[int], wanted: Wanted) -> Floats:
        try:
            return self._thread.submit(super().feed, ids, wanted).result()
        except (RuntimeError, MemoryError) as error:
            raise ChatuiError(f"MLX failed ({summary(error)}). Try a shorter chat, or --engine native.") from error

    def rewind(self, length: int) -> int:
        return self._thread.submit(super().rewind, length).result()

    def close(self) -> None:
        def free() -> None:
            RewindingEngine.close(self)
            self._module, self._cache = None, []
            mx.clear_cache()

        self._thread.submit(free).result()
        self._thread.shutdown()

    def run(self, ids: list[int], wanted: Wanted) -> Floats:
        rows = {"none": 0, "last": 1, "all": len(ids)}[wanted]
        if silent := ids[: len(ids) - rows]:
            self._module(mx.array([silent]), cache=self._cache)
            mx.eval([layer.state for layer in self._cache])  # MLX is lazy, so their logits are never computed.
        if not rows:
            return np.empty((0, self.info.vocab_size), np.float32)
        return np.array(self._module(mx.array([ids[-rows:]]), cache=self._cache)[0].astype(mx.float32))

    def cut(self, length: int) -> bool:
        if not all(layer.is_trimmable() for layer in self._cache):
            return False
        for layer in self._cache:
            layer.trim(self.length - length)
        return True

    def snapshot(self) -> dict[int, Any]:
        return {index: copy.deepcopy(layer) for index, layer in enumerate(self._cache) if type(layer) is not KVCache}

    def restore(self, length: int, snapshot: dict[int, Any]) -> None:
        for index, layer in enumerate(self._cache):
            if index in snapshot:
                self._cache[index] = copy.deepcopy(snapshot[index])
            else:
                layer.trim(self.length - length)

    def clear(self) -> None:
        self._cache = make_prompt_cache(self._module)
