"""A `chatui.kernels.ops.Pool` over torch tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class TorchPool:
    """A block is one index along `axis` of each tensor. Growing and shrinking replace the tensors."""

    def __init__(self, tensors: Sequence[Tensor], axis: int = 0) -> None:
        self.tensors, self._axis = list(tensors), axis

    @property
    def blocks(self) -> int:
        return self.tensors[0].shape[self._axis]

    def parts(self, block: int) -> list[Tensor]:
        self.check(block)
        return [tensor.select(self._axis, block) for tensor in self.tensors]

    def check(self, block: int) -> None:
        if not 0 <= block < self.blocks:
            raise ValueError(f"block {block} is outside a pool of {self.blocks}")

    def grow(self, blocks: int) -> None:
        if blocks > self.blocks:
            self._resize(blocks)

    def shrink(self, blocks: int) -> None:
        if blocks < self.blocks:
            self._resize(blocks)

    def clear(self, block: int) -> None:
        for part in self.parts(block):
            part.zero_()

    def copy(self, source: int, target: int) -> None:
        for old, new in zip(self.parts(source), self.parts(target), strict=True):
            new.copy_(old)

    def save(self, block: int) -> NDArray[np.uint8]:
        return torch.cat([part.cpu().flatten().view(torch.uint8) for part in self.parts(block)]).numpy()

    def load(self, block: int, saved: NDArray[np.uint8]) -> None:
        parts = self.parts(block)
        sizes = [part.nbytes for part in parts]
        if saved.size != sum(sizes):
            raise ValueError("the saved block has another size")
        for part, piece in zip(parts, np.split(saved, np.cumsum(sizes)[:-1]), strict=True):
            aligned = torch.tensor(piece)
            part.copy_(aligned.view(part.dtype).view(part.shape))

    def _resize(self, blocks: int) -> None:
        # All are allocated before any is replaced, so running out of memory changes nothing.
        self.tensors = [self._resized(tensor, blocks) for tensor in self.tensors]

    def _resized(self, tensor: Tensor, blocks: int) -> Tensor:
        shape, kept = list(tensor.shape), min(blocks, self.blocks)
        shape[self._axis] = blocks
        resized = tensor.new_empty(shape)
        resized.narrow(self._axis, 0, kept).copy_(tensor.narrow(self._axis, 0, kept))
        return resized


def state_pool(rows: int, width: int, device: str) -> TorchPool:
    return TorchPool([torch.empty((0, rows, width), dtype=torch.float32, device=device)])
