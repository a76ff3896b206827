"""transformers' own `generate`, as a contender."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.errors import ChatuiError, summary


class _Clock:
    """A streamer that notes when the prompt, and then each token, comes by."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _ids: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is held back."""


class TransformersContender:
    def __init__(self, name: str, model: Any) -> None:
        self.name, self._model = name, model

    def warm_up(self) -> None:
        self.time_decode(list(range(8)), 2)

    def time_prefill(self, ids: Sequence[int]) -> float:
        times = self._generate(ids, 1)
        return times[1] - times[0]

    def time_decode(self, prefix: Sequence[int], steps: int) -> float:
        times = self._generate(prefix, steps + 1)
        return times[-1] - times[1]

    def _generate(self, ids: Sequence[int], count: int) -> list[float]:
        clock, inputs = _Clock(), torch.tensor([ids], device=self._model.device)
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        self._model.generate(inputs, attention_mask=torch.ones_like(inputs), streamer=clock, **settings)
        return clock.times


def transformers_contenders(model: Path | dict[str, Any], ours: EngineInfo) -> list[TransformersContender]:
    """In each precision that may be the faster there. `model` is a folder, or a config to fill with random weights."""
    torch.set_num_threads(ours.threads)
    transformers.utils.logging.disable_progress_bar()
    names = ("float32", "bfloat16") if ours.device == "cpu" else ("bfloat16",)
    return [TransformersContender(f"transformers {name}", _load(model, name, ours.device)) for name in names]


def _load(model: Path | dict[str, Any], precision: str, device: str) -> Any:
    factory, dtype = transformers.AutoModelForCausalLM, getattr(torch, precision)
    try:
        if isinstance(model, Path):
            return factory.from_pretrained(model, dtype=dtype).to(device).eval()
        with torch.device(device):
            return factory.from_config(transformers.AutoConfig.for_model(**model), dtype=dtype).eval()
    except (OSError, ValueError, RuntimeError) as error:
        raise ChatuiError(f"transformers cannot load this model ({summary(error)}). Leave --against out.") from error
