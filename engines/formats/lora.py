"""Merging a LoRA or DoRA adapter into its base model's tensors, in float32."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import damaged
from chatui.engines.formats.safetensors import FLOAT_TYPES, StoredTensor
from chatui.engines.formats.state_dict import ComputedTensor, inner_name, read_tensors, without_wrappers
from chatui.kernels.layouts import Array, widen

Tensors = dict[str, StoredTensor]

HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(decoder\.)?(embed_tokens|wte|embeddings|embed_in|word_embeddings)\.weight")
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
)
_GPT2_CONV1D = re.compile(r"\.c_\w+$|q_attn$")


def merge_adapter(base: Tensors, settings: dict[str, Any], settings_file: Path, weights_file: Path) -> Tensors:
    """`base` with a PEFT adapter applied. Each changed tensor is computed only when it is read."""
    adapter = without_wrappers(read_tensors([weights_file]))
    if not adapter:
        raise damaged(weights_file, "it holds no tensors")
    merge = _Merge(base, settings, settings_file)
    factors: dict[str, Tensors] = defaultdict(dict)
    saved_modules: Tensors = {}
    for name, tensor in adapter.items():
        name = name.removeprefix("base_model.model.")
        if factor := _FACTOR.fullmatch(name):
            factors[factor["module"]][factor["part"] + (factor["bias"] or "")] = tensor
        elif any(f"{module}." in name for module in settings.get("modules_to_save") or ()):
            saved_modules[name] = tensor
        else:
            merge.replace(name.replace(".base_layer.", "."), tensor)
    # PEFT trains a copy of a saved module, and adds factors beside a layer: neither reaches a weight tied to it.
    changed = {*saved_modules, *(f"{module}.weight" for module in factors)}
    if any(name == HEAD or _EMBEDDING.fullmatch(name) for name in map(inner_name, changed)):
        merge.untie_head()
    for name, tensor in saved_modules.items():
        merge.replace(name, tensor)
    for module, parts in factors.items():
        merge.add_factors(module, parts)
    if merge.mismatches:
        raise ChatuiError(
            f"The adapter {settings_file.parent} does not fit its base model: {'; '.join(merge.mismatches)}. "
            "Name the model that it was trained on with --base."
        )
    return merge.tensors


class _Merge:
    def __init__(self, base: Tensors, settings: dict[str, Any], settings_file: Path) -> None:
        self.tensors = dict(base)
        self.mismatches: list[str] = []
        self._settings, self._settings_file = settings, settings_file
        self._names = {inner_name(name): name for name in base}
        self._embedding = next((name for inner, name in self._names.items() if _EMBEDDING.fullmatch(inner)), None)

    def untie_head(self) -> None:
        if HEAD not in self._names and self._embedding:
            self._names[HEAD] = HEAD
            self.tensors[HEAD] = self.tensors[self._embedding]

    def replace(self, name: str, tensor: StoredTensor) -> None:
        if inner_name(name) == HEAD:
            self.untie_head()
        target = self._find(name)
        if target is None:
            return
        old = self.tensors[target].shape
        # Training may have added tokens, so the rows of the embedding and the head may differ.
        first_fixed_axis = 1 if target in (self._embedding, self._names.get(HEAD)) else 0
        if tensor.shape[first_fixed_axis:] != old[first_fixed_axis:]:
            self.mismatches.append(f"{name} is {list(tensor.shape)}, not {list(old)}")
        self.tensors[target] = tensor

    def add_factors(self, module: str, parts: Tensors) -> None:
        is_embedding = "embedding_A" in parts
        prefix = "embedding_" if is_embedding else ""
        lora_a, lora_b = self._factor(module, parts, f"{prefix}A"), self._factor(module, parts, f"{prefix}B")
        target = self._find(f"{module}.weight")
        if target is None:
            return
        weight, magnitude = self.tensors[target], parts.get("magnitude_vector")
        rank, shape = lora_a.shape[0], (lora_b.shape[0], lora_a.shape[1])
        transposed = is_embedding or self._is_conv1d(module, weight, shape)
        expected = weight.shape[::-1] if transposed else weight.shape
        magnitude_fits = magnitude is None or magnitude.shape == shape[:1]
        if shape != expected or lora_b.shape[1] != rank or not magnitude_fits:
            self.mismatches.append(f"{module} is {list(shape)}, not {list(expected)}")
            return
        scale = self._scale(module, rank)

        def merged_weight() -> Array:
            stored = widen(weight.read())
            values = (widen(lora_b.read()) * scale) @ widen(lora_a.read())
            values += stored.T if transposed else stored
            if magnitude:  # DoRA
                values *= (widen(magnitude.read()) / np.linalg.norm(values, axis=1))[:, None]
            return np.ascontiguousarray(values.T if transposed else values)

        self._compute(target, merged_weight)
        if "B.bias" in parts:
            self._add_bias(module, parts["B.bias"], scale)

    def _factor(self, module: str, parts: Tensors, name: str) -> StoredTensor:
        if name not in parts or len(parts[name].shape) != 2:
            raise damaged(self._settings_file.parent, f"{module} lacks a matrix lora_A or lora_B")
        return parts[name]

    def _is_conv1d(self, module: str, weight: StoredTensor, shape: tuple[int, int]) -> bool:
        """Only GPT-2's Conv1D stores [inputs, outputs]. Like PEFT, trust the layer over `fan_in_fan_out`."""
        is_gpt2 = self._embedding is not None and "wte" in self._embedding
        if not is_gpt2 or not _GPT2_CONV1D.search(module):
            return False
        if shape[0] == shape[1]:  # A square weight's shape cannot tell.
            return bool(self._settings.get("fan_in_fan_out"))
        return weight.shape != shape

    def _add_bias(self, module: str, extra: StoredTensor, scale: float) -> None:
        if target := self._find(f"{module}.bias"):
            bias = self.tensors[target]
            self._compute(target, lambda: widen(bias.read()) + scale * widen(extra.read()))

    def _compute(self, name: str, compute: Callable[[], Array]) -> None:
        old = self.tensors[name]
        self.tensors[name] = ComputedTensor(old.path, name, "F32", old.shape, 0, compute=compute)

    def _scale(self, module: str, rank: int) -> float:
        alpha = self._settings.get("lora_alpha", 8)
        try:
            patterns = dict(self._settings.get("alpha_pattern") or {})
            alpha = next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), alpha)
            return float(alpha) / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
        except (TypeError, ValueError, ZeroDivisionError, re.error) as error:
            raise damaged(self._settings_file, f"it gives {module} no usable lora_alpha") from error

    def _find(self, name: str) -> str | None:
        """The base's name for a tensor; a missing one is recorded as a mismatch."""
        target = self._names.get(inner_name(name))
        if target is None or self.tensors[target].dtype not in FLOAT_TYPES:
            self.mismatches.append(f"the base has no float tensor {name}")
            return None
        return target
