"""One quantized matrix among a folder's tensors."""

from typing import NamedTuple

from msgspec.structs import replace

from chatui.engines.core.files import damaged
from chatui.engines.formats.lazy_tensor import LazyTensor, Shape, flattened
from chatui.engines.formats.safetensors import FLOAT_TYPES, StoredTensor

FLOATS = tuple(FLOAT_TYPES)


class Quantized(NamedTuple):
    format: str
    entry: LazyTensor
    notice: str = ""
    """What the user should know, if no layout holds it exactly."""


class StoredMatrix:
    """Its tensors are taken out of the folder's as they are asked for. A stack of matrices counts as one."""

    def __init__(self, tensors: dict[str, StoredTensor], codes: str, module: str) -> None:
        self._tensors, self.name, self.module = tensors, codes, module
        self.stored = tensors.pop(codes)
        self.require(len(self.stored.shape) > 1 and self.stored.nbytes > 0, "is not a matrix")
        self.codes = _flat(self.stored)

    def has(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, dtypes: tuple[str, ...], shape: Shape | None = None) -> StoredTensor:
        self.require(self.has(name), f"comes without {name}")
        tensor = _flat(self._tensors.pop(name))
        self.require(tensor.dtype in dtypes, f"has {name} as {tensor.dtype}")
        self.require(tensor.nbytes > 0 and shape in (None, tensor.shape), f"does not fit the shape of {name}")
        return tensor

    def discard(self, name: str) -> None:
        self._tensors.pop(name, None)

    def require(self, condition: bool, fault: str) -> None:
        if not condition:
            raise damaged(self.stored.path, f"{self.name} {fault}")


def as_bytes(tensor: StoredTensor) -> StoredTensor:
    """Each row as its bytes. numpy has no 8-bit floats."""
    rows = tensor.shape[0]
    return replace(tensor, dtype="U8", shape=(rows, tensor.nbytes // rows))


def _flat(tensor: StoredTensor) -> StoredTensor:
    shape = flattened(tensor.shape)
    return replace(tensor, shape=shape if len(shape) == 2 else (shape[0], 1))
