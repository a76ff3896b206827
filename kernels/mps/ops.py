"""The torch operations, changed where they would expand a matrix at every step on an Apple GPU."""

from collections.abc import Callable

import torch

from chatui.kernels.layouts import Dense, Matrix
from chatui.kernels.mps.matrices import MpsMatrix, stays_packed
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
