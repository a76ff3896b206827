"""torch modules whose weights stay packed, to take the place of `nn.Linear` and `nn.Embedding` in any model."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from chatui.kernels.layouts import Matrix
from chatui.kernels.ops import Buffer, Chunk, Ops

_ONE_TOKEN = (Chunk(1),)
_LAYERS: "weakref.WeakValueDictionary[int, PackedLayer]" = weakref.WeakValueDictionary()


class DeferredWeight(Tensor):
    """Tells its shape, type and device for free; its values are made only if something computes with them."""

    values_of: "functools._lru_cache_wrapper[Tensor]"

    @staticmethod
    def __new__(cls: Any, shape: torch.Size, device: str, dtype: torch.dtype, make: Callable[[], Tensor]) -> Any:
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device(device))
        weight.values_of = functools.cache(lambda: make().to(device, dtype))
        return weight

    @property
    def was_made(self) -> bool:
        return self.values_of.cache_info().currsize > 0

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.values_of(), (args, kwargs or {}))
        return operation(*args, **kwargs)


class Workspace:
    """The buffers that all the layers of a model share, since only one layer runs at a time."""

    def __init__(self, ops: Ops, dtype: torch.dtype) -> None:
        self.ops, self.dtype = ops, dtype
        self._buffers: dict[tuple[str, int], tuple[Buffer, Tensor]] = {}

    def buffer(self, purpose: str, width: int) -> tuple[Buffer, Tensor]:
        """As the kernels know it, and as a tensor over the same memory."""
        if (purpose, width) not in self._buffers:
            buffer = self.ops.buffer(width)
            self._buffers[purpose, width] = buffer, torch.as_tensor(buffer)
        return self._buffers[purpose, width]


class StandIn(nn.Module):
    """Takes a layer's place, with the attributes that the code around it may read."""

    def __init__(self, original: nn.Module, device: str, dtype: torch.dtype, make_weight: Callable[[], Tensor]) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(original).items() if not name.startswith("_")})
        self.weight = DeferredWeight(original.get_parameter("weight").shape, device, dtype, make_weight)
        self.bias: Tensor | None = getattr(original, "bias", None)


class PackedLayer(StandIn):
    def __init__(self, original: nn.Module, matrix: Matrix, workspace: Workspace, transposed: bool = False) -> None:
        super().__init__(
            original,
            workspace.ops.device,
            workspace.dtype,
            lambda: torch.from_numpy(matrix.expand().T if transposed else matrix.expand()),
        )
        self.handle = id(self)
        _LAYERS[self.handle] = self

    def compute(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class PackedLinear(PackedLayer):
    """`transposed` says that the original kept its weight as `[inputs, outputs]`."""

    def __init__(self, original: nn.Module, matrix: Matrix, workspace: Workspace, transposed: bool = False) -> None:
        ops = workspace.ops
        super().__init__(original, matrix, workspace, transposed)
        self._rows, placed = matrix.rows, ops.matrix(matrix)
        x, self._input = workspace.buffer("input", matrix.columns)
        out, self._output = workspace.buffer("output", matrix.rows)
        self._step = ops.record(lambda: ops.linear(x, [(out, placed)]))
        self._first_rows = self._input[:1], self._output[0]

    def forward(self, x: Tensor) -> Tensor:
        product = _opaque(x, self.handle, self._rows, x.dtype) if torch.compiler.is_compiling() else self.compute(x)
        return product if self.bias is None else product + self.bias

    def compute(self, x: Tensor) -> Tensor:
        tokens = x.detach().reshape(-1, x.shape[-1])
        result = x.new_empty((*x.shape[:-1], self._rows))
        if len(tokens) == 1:  # Decoding, where slicing would cost as much as a small product.
            self._first_rows[0].copy_(tokens)
            self._step.run(_ONE_TOKEN)
            return result.copy_(self._first_rows[1])
        capacity, rows = len(self._input), result.view(-1, self._rows)
        for start in range(0, len(tokens), capacity):
            count = min(capacity, len(tokens) - start)
            self._input[:count] = tokens[start : start + count]
            self._step.run([Chunk(count)])
            rows[start : start + count] = self._output[:count]
        return result


class PackedEmbedding(PackedLayer):
    """The table stays on the host, where a tied head's packed copy is mapped anyway."""

    def __init__(self, original: nn.Module, matrix: Matrix, workspace: Workspace) -> None:
        super().__init__(original, matrix, workspace)
        self._matrix, self._width, self._dtype = matrix, matrix.columns, workspace.dtype

    def forward(self, ids: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            rows: Tensor = _opaque(ids[..., None], self.handle, self._width, self._dtype)
            return rows
        return self.compute(ids[..., None])

    def compute(self, x: Tensor) -> Tensor:
        rows = torch.from_numpy(self._matrix.take_rows(x.flatten().cpu().numpy()).expand())
        return rows.to(x.device, self._dtype).reshape(*x.shape[:-1], self._width)


@torch.library.custom_op("chatui::packed_layer", mutates_args=())
def _opaque(x: Tensor, handle: int, width: int, dtype: torch.dtype) -> Tensor:
    """One node in a compiled graph, which could not trace into the kernels."""
    return _LAYERS[handle].compute(x)


@_opaque.register_fake
def _shape_only(x: Tensor, handle: int, width: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], width), dtype=dtype)
