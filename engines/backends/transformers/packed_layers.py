"""Swapping a torch module's linear layers for packed ones, with one layer's floats in memory at a time."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from chatui.engines.backends.transformers.forward import Forward
from chatui.engines.backends.transformers.lazy_linear import LazyLinear, calibrate, is_transposed
from chatui.engines.backends.transformers.placement import Placement
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.rounding import round_to_int8
from chatui.engines.hardware.cores_and_memory import compute_threads
from chatui.engines.quantization.calibration import calibration_tokens
from chatui.engines.quantization.packed_cache import PackedCache, source_key
from chatui.engines.sources.model_files import ModelFiles
from chatui.kernels.layouts import BLOCK, Affine, Dense, Matrix
from chatui.kernels.torch_layers import Workspace

if TYPE_CHECKING:
    from chatui.kernels.cuda.ops import TritonOps

CAPACITY = 128
CALIBRATION_TOKENS = 4096
CALIBRATION_ROW = 1024
_ROUTER = re.compile(r"(^|\.)(gate|router)$")

Run = Callable[[list[list[int]]], object]


def packable_layers(module: nn.Module, vocabulary: int | None) -> dict[str, nn.Module]:
    """Plain linear layers and the token embedding. A subclass may compute anything; routers lose too much."""

    def is_packable(name: str, layer: nn.Module) -> bool:
        is_embedding = type(layer) is nn.Embedding and layer.num_embeddings == vocabulary and layer.max_norm is None
        if not (is_embedding or type(layer) is nn.Linear or is_transposed(layer)):
            return False
        weight = layer._parameters.get("weight")
        if weight is None or not weight.is_floating_point():
            return False
        has_hooks = layer._forward_hooks or layer._forward_pre_hooks
        is_tiny = min(weight.shape) < BLOCK
        is_router = _ROUTER.search(name) and weight.shape[0] < weight.shape[1]
        return not (has_hooks or is_tiny or is_router)

    layers = module.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in layers if name and is_packable(name, layer)}


@dataclass(frozen=True)
class Packing:
    """Quantizes a module's layers through the packed cache. `files` and `settings` make up the cache key."""

    source: ModelFiles
    options: LoadOptions
    placement: Placement
    monitor: Monitor
    files: Sequence[Path]
    settings: object
    vocabulary: int | None
    context: int

    def apply(
        self, forward: Forward, readers: Mapping[int, Callable[[], Tensor]], settle: Callable[[], None], run: Run
    ) -> None:
        """`readers` load the parameters that are only placeholders, by their `id`.

        `settle` moves the remaining parameters to the device, once the packed ones are out. `run` is a forward pass.
        """
        torch.backends.mha.set_fastpath_enabled(False)  # TransformerEncoderLayer's fast path bypasses its layers.
        module = forward.module
        layers = packable_layers(module, self.vocabulary)
        keys: dict[tuple[int, bool], str] = {}
        lazy_layers: dict[nn.Module, LazyLinear] = {}
        for name, layer in layers.items():
            weight = layer.get_parameter("weight")
            key = keys.setdefault((id(weight), is_transposed(layer)), name)
            lazy_layers.setdefault(
                layer, LazyLinear(layer, key, readers.get(id(weight), weight.detach), self.placement)
            )
            module.set_submodule(name, lazy_layers[layer])
        settle()
        matrices = self._matrices(list(lazy_layers.values()), run)
        forward.ops = self.placement.compute_device.open(CAPACITY, self.monitor)
        if forward.ops.name == "triton":
            cast("TritonOps", forward.ops).expect_single_products()
        if self.placement.compute_device.runs_c_kernels:
            # torch's idle threads spin, on the cores that ours need. On two busy cores that cost a factor of 6 or more.
            torch.set_num_threads(max(1, self.placement.compute_device.threads // 4))
        workspace = Workspace(forward.ops, self.placement.dtype)
        packed = {layer: lazy.packed(matrices[lazy.key], workspace) for layer, lazy in lazy_layers.items()}
        for name, layer in layers.items():
            module.set_submodule(name, packed[layer])
        forward.packed_bytes = sum(matrix.nbytes for matrix in matrices.values())
        floats = sum(weight.numel() for weight in module.parameters())
        quantized = sum(matrix.rows * matrix.columns for matrix in matrices.values())
        share = floats / (floats + quantized)
        if share > 0.25:
            self.monitor.notice(f"{share:.0%} of the weights are not in plain linear layers, so they stay floats.")

    def _matrices(self, layers: list[LazyLinear], run: Run) -> dict[str, Matrix]:
        quant, distinct = self.placement.quant, {layer.key: layer for layer in layers}

        def pack() -> Iterator[tuple[str, Affine]]:
            fitted: dict[str, Affine] = {}
            if quant == "int4":
                threads = compute_threads(self.options.threads)
                fitted = calibrate(
                    layers, partial(run, self._calibration_rows()), self.vocabulary, threads, self.monitor
                )
            for done, (key, layer) in enumerate(distinct.items()):
                self.monitor.report(Progress(f"Quantizing to {quant} (first load only)", done, len(distinct)))
                yield key, fitted.pop(key) if key in fitted else layer.quantized(_to_int8)

        key = source_key(self.files, "torch layers", self.settings, list(distinct), quant)
        size = sum(layer.weight.numel() for layer in distinct.values()) // (2 if quant == "int4" else 1)
        about = {"model": self.source.name, "quant": quant}
        return PackedCache(self.options.cache_dir).fetch(key, about, size, pack, self.monitor)

    def _calibration_rows(self) -> list[list[int]]:
        ids = calibration_tokens(self.source)
        if self.vocabulary:
            ids = [token for token in ids if token < self.vocabulary]
        width = min(CALIBRATION_ROW, self.context, len(ids))
        return [ids[start : start + width] for start in range(0, min(len(ids), CALIBRATION_TOKENS) - width + 1, width)]


def _to_int8(weights: Tensor) -> Affine:
    return round_to_int8(Dense(weights.float().numpy()))
