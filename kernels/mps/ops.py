"""The torch operations, changed where they would expand a matrix or make the host wait for an Apple GPU."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from chatui.kernels.layouts import Dense, Matrix
from chatui.kernels.mps.matrices import MpsMatrix, stays_packed
from chatui.kernels.ops import MAX_DECODE_TOKENS
from chatui.kernels.reference.matrices import TorchMatrix
from chatui.kernels.reference.ops import TorchOps


class MpsOps(TorchOps):
    def __init__(
        self, capacity: int, device: str, dtype: torch.dtype, notice: Callable[[str], None] = lambda text: None
    ) -> None:
        super().__init__(capacity, device, dtype)
        self._ids = torch.zeros(capacity, dtype=torch.long)
        self._notice, self._has_expanded = notice, False

    def matrix(self, matrix: Matrix) -> TorchMatrix:
        if not (isinstance(matrix, Dense) or stays_packed(matrix) or self._has_expanded):
            self._has_expanded = True
            self._notice(
                "The Apple GPU has no packed kernel for some of these weights, so they are expanded to floats, "
                "which takes more memory. --device cpu keeps them packed."
            )
        return MpsMatrix(matrix, self.device, self.dtype)

    def expert_linear(self, out: Tensor, x: Tensor, matrix: TorchMatrix, choice: Tensor, experts: int) -> None:
        # In prefill, reading the choices back costs less than copying an expert for each token.
        if any(chunk.tokens > MAX_DECODE_TOKENS for chunk, _ in self.chunks):
            super().expert_linear(out, x, matrix, choice, experts)
            return
        chosen = choice.shape[1] // 2
        numbers = choice[: self.count, :chosen].long()
        inputs = x[: self.count].view(self.count, -1, matrix.columns).expand(-1, chosen, -1)
        results = [
            cast(MpsMatrix, matrix).multiply_expert(inputs[token, rank, None], numbers[token, rank, None], experts)
            for token in range(self.count)
            for rank in range(chosen)
        ]
        out[: self.count] = torch.cat(results).view(self.count, -1)
