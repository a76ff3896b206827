"""The pools on a GPU, and where a position lies in a KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from chatui.kernels.cache_spec import PAGE_TOKENS, CacheSpec
from chatui.kernels.cuda.launch import jit
from chatui.kernels.reference.pools import TorchPool

PAGE = tl.constexpr(PAGE_TOKENS)


class CudaPool(TorchPool):
    """Growing or shrinking moves it, so `before_moving` must drop every graph and launch that has its address."""

    def __init__(self, tensors: Sequence[Tensor], before_moving: Callable[[], None]) -> None:
        super().__init__(tensors)
        self._before_moving = before_moving

    def shrink(self, blocks: int) -> None:
        if blocks < self.blocks:
            super().shrink(blocks)
            torch.cuda.empty_cache()  # Or torch would keep the memory for itself.

    def _resize(self, blocks: int) -> None:
        self._before_moving()
        super()._resize(blocks)


class CudaCache(CudaPool):
    """`[pages, keys or values, heads, positions, head size]`, so no stride depends on the number of pages."""

    def __init__(self, spec: CacheSpec, device: str, dtype: torch.dtype, before_moving: Callable[[], None]) -> None:
        shape = 0, 2, spec.heads, PAGE_TOKENS
        tensors = [torch.empty((*shape, spec.head_size), dtype=torch.int8 if spec.int8 else dtype, device=device)]
        if spec.int8:
            tensors.append(torch.empty(shape, dtype=torch.float32, device=device))
        super().__init__(tensors, before_moving)
        self.spec = spec

    @property
    def pointers(self) -> tuple[Tensor, Tensor]:
        """The entries and the scales. A float cache has no scales, and its kernels never read that pointer."""
        return self.tensors[0], self.tensors[-1]


@dataclass(frozen=True)
class CacheShape:
    """What a kernel is compiled for."""

    heads: int
    size: int
    padded_size: int  # A power of two that the tensor cores take.
    window: int
    int8: bool
    hadamard_stages: int
    table: int  # Which of a chunk's page tables is this cache's.


@jit
def key_index(table: tl.tensor, position: tl.tensor, head: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """Counted in heads, as the scales are. The value is `HEADS * PAGE` further on."""
    entry = position // PAGE
    page = tl.load(table + entry).to(tl.int64)
    return (page * (2 * HEADS) + head) * PAGE + (position - entry * PAGE)
