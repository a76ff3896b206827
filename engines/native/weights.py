"""Where a decoder's tensors come from. They go by their Hugging Face names, whatever the file calls them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from chatui.engines.files import damaged
from chatui.engines.formats.safetensors import FLOAT_TYPES, StoredTensor, list_tensors
from chatui.engines.sources.folder import weight_files
from chatui.kernels.layouts import Dense, Floats, Matrix, widen

Shape = tuple[int, ...]


class Weights(Protocol):
    def matrix(self, name: str, rows: int, columns: int) -> Matrix: ...

    def values(self, name: str, shape: Shape) -> Floats:
        """A norm's weight, a bias or the like."""


class FolderWeights:
    """A folder of safetensors files."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, weight_files(folder)
        self.tensors = {name: tensor for path in self.files for name, tensor in list_tensors(path).items()}

    def check(self, shapes: Mapping[str, Shape]) -> None:
        faults = [fault for name, shape in shapes.items() if (fault := _fault(name, self.tensors.get(name), shape))]
        if faults:
            more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
            raise damaged(self.folder, f"its weights do not match config.json: {'; '.join(faults[:5])}{more}")

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        return Dense(self.tensors[name].read())

    def values(self, name: str, shape: Shape) -> Floats:
        return widen(self.tensors[name].read())


class Overlay:
    """Other weights, with some matrices replaced and the dense rest brought to one width."""

    def __init__(self, base: Weights, replaced: dict[str, Matrix], sixteen_bits: bool) -> None:
        self._base, self._replaced, self._sixteen_bits = base, replaced, sixteen_bits
        self.values = base.values

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        # Handed over, not kept: a device that copies a matrix then holds the only copy.
        matrix = self._replaced.pop(name, None) or self._base.matrix(name, rows, columns)
        return matrix.with_width(self._sixteen_bits) if isinstance(matrix, Dense) else matrix


def _fault(name: str, tensor: StoredTensor | None, shape: Shape) -> str | None:
    if tensor is None:
        return f"{name} is missing"
    if tensor.shape != shape:
        return f"{name} is {list(tensor.shape)}, not {list(shape)}"
    return None if tensor.dtype in FLOAT_TYPES else f"{name} holds {tensor.dtype}, not floats"
