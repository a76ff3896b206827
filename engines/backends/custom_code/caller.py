"""Calls a user's module, whose calling convention is inferred from its signature and its output."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from chatui.engines.backends.transformers.forward import Forward
from chatui.engines.core.errors import ChatuiError
from chatui.engines.sources.user_code import running

_CACHE_NAMES = ("caches", "cache", "past_key_values", "kv_cache", "kv_caches", "past_kv", "past", "state", "states")


class Caller:
    def __init__(self, module: nn.Module, device: str, bf16: bool) -> None:
        self.name, self.forward = type(module).__name__, Forward(module)
        self._device, self._bf16 = torch.device(device), bf16
        self._parameters = inspect.signature(module.forward).parameters
        self.cache_keyword = next((name for name in _CACHE_NAMES if name in self._parameters), None)
        self._advice = "Check that its forward takes token ids [batch, tokens]; try a shorter --context"
        self._advice += " or --no-bf16." if bf16 else "."

    @torch.inference_mode()
    def __call__(self, rows: Sequence[Sequence[int]], cache: Any = None, keep: int = 1) -> tuple[Tensor, Any]:
        """The first sequence's logits, perhaps only the last ones, and the cache that now holds the tokens."""
        arguments: dict[str, Any] = {"logits_to_keep": keep} if "logits_to_keep" in self._parameters else {}
        if "use_cache" in self._parameters:
            arguments["use_cache"] = self.cache_keyword is not None
        if self.cache_keyword:
            arguments[self.cache_keyword] = cache
        # Model code tends to make float32 tables, which autocast lets it combine with bfloat16 weights.
        with (
            running(f"Running {self.name}", self._advice),
            torch.autocast(self._device.type, torch.bfloat16, self._bf16),
        ):
            try:
                output = self.forward(torch.tensor(rows, device=self._device), **arguments)
            except torch.OutOfMemoryError as error:
                raise ChatuiError(f"{self._device} is out of memory. Try a shorter --context.") from error
        return self._logits(output), self._cache(output) if self.cache_keyword else None

    def _logits(self, output: Any) -> Tensor:
        parts = output if isinstance(output, tuple | list) else [output]
        for logits in (_field(output, "logits"), *parts):
            if isinstance(logits, Tensor) and logits.ndim in (2, 3) and logits.is_floating_point():
                return logits[0] if logits.ndim == 3 else logits[-1:]
        raise ChatuiError(
            f"{self.name} returned a {type(output).__name__} without logits. Its forward must return "
            '[batch, tokens, vocabulary]: bare, in a tuple, under "logits" or as .logits.'
        )

    def _cache(self, output: Any) -> Any:
        named = (_field(output, name) for name in (self.cache_keyword, *_CACHE_NAMES))
        last = output[-1] if isinstance(output, tuple | list) and len(output) > 1 else None
        return next((cache for cache in named if cache is not None), last)


def _field(output: Any, name: str | None) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, str(name), None)
