"""A transformers model behind the engine contract."""

import gc
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from chatui.engines.backends.transformers.forward import Forward
from chatui.engines.core.contract import EngineInfo, Wanted
from chatui.engines.core.errors import ChatuiError
from chatui.engines.hardware.out_of_memory import release
from chatui.kernels.ops import KernelFailure

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
_PROBE = (3, 4, 5, 6, 7, 8)


def _holds_only_attention(cache: Any) -> bool:
    plain_layers = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(type(layer) in plain_layers for layer in cache.layers)


class TransformersEngine:
    # torch rounds a batch differently from single tokens, so checking drafts could change a reply.
    draft_tokens = 0

    def __init__(self, forward: Forward, info: EngineInfo) -> None:
        self.info = info
        self.chunk_tokens = 128 if info.device == "cpu" else 1024
        self._forward = forward
        self._device = info.device.partition(",")[0]  # Across several GPUs, accelerate takes the ids from the first.
        parameters = inspect.signature(forward.module.forward).parameters
        # An unknown keyword would be dropped silently, and its name differs between versions.
        self._cache_keyword = next((name for name in _CACHE_KEYWORDS if name in parameters), None)
        self._can_limit_logits = "logits_to_keep" in parameters
        self._cache: Any = None
        self._ids: list[int] = []
        self._can_crop = False
        self._can_add_chunks = True
        self._is_loaded = False
        self._probe_cache()
        self._is_loaded = True

    def _probe_cache(self) -> None:
        """Finds out whether the model's cache can be truncated, and whether it takes several new tokens at once."""
        expected = self.feed(_PROBE, "last")
        self._can_crop = _holds_only_attention(self._cache)
        self.rewind(0)
        if self._can_crop:
            return
        # Some recurrent models, such as Mamba, silently ignore their state when given several tokens.
        self.feed(_PROBE[:-2], "none")
        error = np.abs(self.feed(_PROBE[-2:], "last") - expected).max() / np.abs(expected).max()
        is_float32 = not self.info.bf16 and self.info.quant == "none"
        tolerance = 1e-4 if is_float32 else 2e-2
        self._can_add_chunks = self._cache is not None and bool(error < tolerance)
        self.rewind(0)

    @torch.inference_mode()
    def feed(self, ids: Sequence[int], wanted: Wanted) -> NDArray[np.float32]:
        rows = {"none": 0, "last": 1, "all": len(ids)}[wanted]
        self._ids.extend(ids)
        if len(ids) > 1 and not self._can_add_chunks:
            self._cache = None
            if not rows:
                return np.empty((0, self.info.vocab_size), np.float32)
        arguments: dict[str, Any] = {"logits_to_keep": max(rows, 1)} if self._can_limit_logits else {}
        if self._cache_keyword:
            arguments |= {self._cache_keyword: self._cache, "use_cache": True}
        new_ids = self._ids if self._cache is None else list(ids)
        try:
            output = self._forward(torch.tensor([new_ids], device=self._device), **arguments)
        except torch.OutOfMemoryError as error:
            raise ChatuiError(f"{self.info.device} is out of memory. Try a shorter chat or context.") from error
        except KernelFailure as error:
            if not self._is_loaded:  # The load falls back.
                raise
            raise ChatuiError(f"A Triton kernel failed ({error}). Start again with --device cpu.") from error
        self._cache = output.get(self._cache_keyword) if self._cache_keyword else None
        logits = output.logits[0]
        return np.asarray(logits[len(logits) - rows :].float().cpu().numpy(), np.float32)

    def rewind(self, length: int) -> int:
        if 0 < length < len(self._ids) and self._can_crop:
            self._cache.crop(length - len(self._ids))
            del self._ids[length:]
        elif length < len(self._ids):
            # A cache made without the model's config keeps every token, also in sliding-window layers, where
            # the mask hides the old ones: that is what lets it be cropped. A recurrent state can only start again.
            self._cache = DynamicCache() if self._can_crop else None
            self._ids.clear()
        return len(self._ids)

    def close(self) -> None:
        self._cache = None
        self._forward.close()
        gc.collect()  # Modules form reference cycles.
        release(self._device)
