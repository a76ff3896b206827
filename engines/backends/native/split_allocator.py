"""Places each matrix and KV cache of a split model on the GPU or on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import cast

from chatui.engines.models.allocator import DeviceAllocator
from chatui.engines.models.specs import Architecture
from chatui.engines.models.weights import Weights
from chatui.engines.planning.weight_sizes import is_on_gpu
from chatui.kernels.ops import DeviceMatrix, Ops
from chatui.kernels.split import SplitOps


class SplitAllocator(DeviceAllocator):
    """A layer asks for its KV cache or its state after a matrix, so that goes to the same device."""

    def __init__(
        self,
        gpu: Ops,
        host: Ops,
        weights: Weights,
        int8_cache: bool,
        placed: Callable[[], None],
        *,
        arch: Architecture,
        gpu_layers: int,
        cpu_experts: int,
    ) -> None:
        self._split = SplitOps(gpu, host)
        super().__init__(cast(Ops, self._split), weights, int8_cache, placed)
        self._is_on_gpu = partial(is_on_gpu, arch, gpu_layers=gpu_layers, cpu_experts=cpu_experts)

    def matrix(self, name: str, rows: int, columns: int) -> DeviceMatrix:
        split = self._split
        split.placing_on = split.gpu if self._is_on_gpu(name) else split.host
        return super().matrix(name, rows, columns)
