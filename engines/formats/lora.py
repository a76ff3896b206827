"""Merging a LoRA or DoRA adapter into its base model's tensors, in float32."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import damaged
from chatui.engines.formats.safetensors import FLOAT_TYPES, StoredTensor
from chatui.engines.formats.state_dict import ComputedTensor, inner_name, read_tensors, without_wrappers
from chatui.engines.sources.adapters import SETTINGS_FILE, adapter_files, read_settings
from chatui.kernels.layouts import Array, widen

Tensors = dict[str, StoredTensor]

HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(decoder\.)?(embed_tokens|wte|embeddings|embed_in|word_embeddings)\.weight")
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?")


def merged(base: Tensors, folder: Path) -> Tensors:
    settings = read_settings(folder)
    adapter = without_wrappers(read_tensors(adapter_files(folder)[1:]))
    if not adapter:
        raise damaged(adapter_files(folder)[1], "it holds no tensors")
    merge = _Merge(base, settings, folder)
    factors: dict[str, Tensors] = defaultdict(dict)
    copies: Tensors = {}
    for name, tensor in adapter.items():
        name = name.removeprefix("base_model.model.")
        if part := _FACTOR.fullmatch(name):
            factors[part[1]][part[2] + (part[3] or "")] = tensor
        elif any(f"{module}." in name for module in settings.get("modules_to_save") or ()):
            copies[name] = tensor
        else:
            merge.replace(name.replace(".base_layer.", "."), tensor)
    # peft trains a copy of a saved module, and adds factors beside a layer: neither reaches a weight tied to it.
    merge.untie_head({*copies, *(f"{module}.weight" for module in factors)})
    for name, tensor in copies.items():
        merge.replace(name, tensor)
    for module, parts in factors.items():
        merge.add_factors(module, parts)
    if merge.faults:
        raise ChatuiError(
            f"The adapter {folder} does not fit its base model: {'; '.join(merge.faults)}. "
            "Name the model that it was trained on with --base."
        )
    return merge.tensors


class _Merge:
    def __init__(self, base: Tensors, settings: dict[str, Any], folder: Path) -> None:
        self.tensors, self._settings, self._folder = dict(base), settings, folder
        self.faults: list[str] = []
        self._names = {inner_name(name): name for name in base}
        self._embedding = next((name for inner, name in self._names.items() if _EMBEDDING.fullmatch(inner)), None)

    def untie_head(self, changed: set[str]) -> None:
        touched = any(name == HEAD or _EMBEDDING.fullmatch(name) for name in map(inner_name, changed))
        if touched and HEAD not in self._names and self._embedding:
            self._names[HEAD] = HEAD
            self.tensors[HEAD] = self.tensors[self._embedding]

    def replace(self, name: str, tensor: StoredTensor) -> None:
        self.untie_head({name} if inner_name(name) == HEAD else set())
        if target := self._find(name):
            old = self.tensors[target].shape
            # Tokens may have been added for the training.
            fixed = 1 if target in (self._embedding, self._names.get(HEAD)) else 0
            if tensor.shape[fixed:] != old[fixed:]:
                self.faults.append(f"{name} is {list(tensor.shape)}, not {list(old)}")
            self.tensors[target] = tensor

    def add_factors(self, module: str, parts: Tensors) -> None:
        is_table = "embedding_A" in parts
        first, second = (parts.get(f"embedding_{side}" if is_table else side) for side in "AB")
        if first is None or second is None or (len(first.shape), len(second.shape)) != (2, 2):
            raise damaged(self._folder, f"{module} lacks a matrix lora_A or lora_B")
        if not (target := self._find(f"{module}.weight")):
            return
        weight, magnitude, shape = (
            self.tensors[target],
            parts.get("magnitude_vector"),
            (second.shape[0], first.shape[1]),
        )
        # Like peft, trust the layer over the setting: only GPT-2's kin store a weight as [inputs, outputs].
        is_conv1d = self._embedding is not None and "wte" in self._embedding and re.search(r"\.c_\w+$|q_attn$", module)
        says_so = self._settings.get("fan_in_fan_out") if shape[0] == shape[1] else weight.shape != shape
        transposed = is_table or bool(is_conv1d and says_so)
        expected = weight.shape[::-1] if transposed else weight.shape
        if shape != expected or first.shape[0] != second.shape[1] or (magnitude and magnitude.shape != shape[:1]):
            self.faults.append(f"{module} is {list(shape)}, not {list(expected)}")
            return
        scale = self._scale(module, first.shape[0])

        def compute() -> Array:
            stored = widen(weight.read())
            values = (widen(second.read()) * scale) @ widen(first.read())
            values += stored.T if transposed else stored
            if magnitude:
                values *= (widen(magnitude.read()) / np.linalg.norm(values, axis=1))[:, None]
            return np.ascontiguousarray(values.T if transposed else values)

        self.tensors[target] = ComputedTensor(weight.path, target, "F32", weight.shape, 0, compute=compute)
        if (extra := parts.get("B.bias")) and (target := self._find(f"{module}.bias")):
            bias = self.tensors[target]
            self.tensors[target] = ComputedTensor(
                bias.path,
                target,
                "F32",
                bias.shape,
                0,
                compute=lambda: widen(bias.read()) + scale * widen(extra.read()),
            )

    def _scale(self, module: str, rank: int) -> float:
        alpha = self._settings.get("lora_alpha", 8)
        try:
            patterns = dict(self._settings.get("alpha_pattern") or {})
            alpha = next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), alpha)
            return float(alpha) / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
        except (TypeError, ValueError, ZeroDivisionError, re.error) as error:
            raise damaged(self._folder / SETTINGS_FILE, f"it gives {module} no usable lora_alpha") from error

    def _find(self, name: str) -> str | None:
        target = self._names.get(inner_name(name))
        if target is None or self.tensors[target].dtype not in FLOAT_TYPES:
            self.faults.append(f"the base has no float tensor {name}")
            return None
        return target
