"""Linear layers that read their weights on demand, and their int4 calibration during one forward pass."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn import functional

from chatui.engines.backends.transformers.placement import Placement
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.quantization.bit_widths import UNIFORM_INT4
from chatui.engines.quantization.gptq import STAGE, Gptq, Hessian
from chatui.kernels.layouts import Affine, Dense, Matrix, stack
from chatui.kernels.torch_layers import PackedEmbedding, PackedLinear, StandIn, Workspace

MIN_CALIBRATION_TOKENS = 64  # A layer that sees fewer, such as a rare expert, stays int8.
ROWS_AT_ONCE = 4096


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer that stores [inputs, outputs]."""
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")


class LazyLinear(StandIn):
    """Reads its weight for each call and drops it again. Layers that share a weight have the same `key`."""

    def __init__(self, layer: nn.Module, key: str, read: Callable[[], Tensor], placement: Placement) -> None:
        super().__init__(layer, placement.device, placement.dtype, read)
        self.key, self._read = key, read
        self._original: Callable[[], nn.Module] = lambda: layer  # A plain attribute would register it.
        self.is_embedding, self._transposed = isinstance(layer, nn.Embedding), is_transposed(layer)
        self.rows = self.weight.shape[1] if self._transposed else self.weight.shape[0]
        self.observe: Callable[[LazyLinear, Tensor], None] = lambda layer, x: None

    def forward(self, x: Tensor) -> Tensor:
        matrix = self._matrix()
        if self.is_embedding:
            return matrix[x.to(matrix.device)].to(x.device, self.weight.dtype)
        self.observe(self, x)
        return functional.linear(x, matrix.to(x), None if self.bias is None else self.bias.to(x))

    def quantized(self, quantize: Callable[[Tensor], Affine]) -> Affine:
        matrix = stack([quantize(rows) for rows in torch.split(self._matrix().cpu(), ROWS_AT_ONCE)])
        assert isinstance(matrix, Affine)
        return matrix

    def packed(self, matrix: Matrix, workspace: Workspace) -> nn.Module:
        if self.is_embedding:
            return PackedEmbedding(self._original(), matrix, workspace)
        return PackedLinear(self._original(), matrix, workspace, self._transposed)

    def _matrix(self) -> Tensor:
        return self._read().T if self._transposed else self._read()


class _ReachedHead(BaseException):
    """Ends the pass before the logits, the largest tensor of all. No handler in a model's code catches it."""


def calibrate(
    layers: Sequence[LazyLinear], run: Callable[[], object], vocabulary: int | None, threads: int, monitor: Monitor
) -> dict[str, Affine]:
    """The int4 matrices, by key, of the layers that `run` reaches, except the head."""
    linears = [layer for layer in layers if not layer.is_embedding]
    head = next((layer for layer in reversed(linears) if vocabulary in (layer.rows, None)), None)
    fitted: dict[str, Affine] = {}
    last_seen: tuple[Tensor, Hessian] | None = None
    gptq = Gptq(threads, monitor)

    def fit(layer: LazyLinear, x: Tensor) -> None:
        nonlocal last_seen
        monitor.report(Progress(STAGE, len(fitted), len(linears)))
        if layer is head and layer is linears[-1]:
            raise _ReachedHead
        tokens = x.numel() // x.shape[-1]
        if layer is head or layer.key in fitted or tokens < MIN_CALIBRATION_TOKENS:
            return
        if last_seen is None or last_seen[0] is not x:  # Queries, keys and values share their input.
            last_seen = x, gptq.hessian_of(x.reshape(-1, x.shape[-1]).float().cpu().numpy())
        hessian = last_seen[1]
        fitted[layer.key] = layer.quantized(lambda rows: gptq.fit(Dense(rows.float().numpy()), hessian, *UNIFORM_INT4))

    for layer in linears:
        layer.observe = fit
    with suppress(_ReachedHead), torch.inference_mode():
        run()
    return fitted
