"""Where a decoder's tensors come from. They go by Llama's Hugging Face names, whatever the file calls them."""

from typing import Protocol

from chatui.kernels.layouts import Dense, Floats, Matrix

Shape = tuple[int, ...]


class Weights(Protocol):
    def matrix(self, name: str, rows: int, columns: int) -> Matrix: ...

    def values(self, name: str, shape: Shape) -> Floats:
        """A norm's weight, a bias or the like."""


class Overlay:
    """Other weights, with some matrices replaced and the dense rest converted to one precision."""

    def __init__(self, base: Weights, replaced: dict[str, Matrix], bf16: bool) -> None:
        self._base, self._replaced, self._bf16 = base, replaced, bf16
        self.values = base.values

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        # Handed over, not kept: a device that copies a matrix then holds the only copy.
        matrix = self._replaced.pop(name, None) or self._base.matrix(name, rows, columns)
        return matrix.with_width(self._bf16) if isinstance(matrix, Dense) else matrix


class Expanded:
    """Other weights, with their quantized matrices dequantized."""

    def __init__(self, base: Weights) -> None:
        self._base, self.values = base, base.values

    def matrix(self, name: str, rows: int, columns: int) -> Dense:
        matrix = self._base.matrix(name, rows, columns)
        return matrix if isinstance(matrix, Dense) else Dense(matrix.expand())
