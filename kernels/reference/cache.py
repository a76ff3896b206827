"""The paged KV cache in torch. It is addressed by slices alone, so no page table has to reach the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from chatui.kernels.cache_spec import PAGE_TOKENS, CacheSpec, pages_for
from chatui.kernels.reference.matrices import hadamard_on, hadamard_transform
from chatui.kernels.reference.pools import TorchPool


class TorchCache(TorchPool):
    """`[keys or values, heads, pages, positions, head size]`, and for int8 the scales, with a last axis of 1.

    Pages that lie side by side can be read as one view. So a page's place here need not be its number: see `line_up`.
    """

    def __init__(self, spec: CacheSpec, device: str, dtype: torch.dtype) -> None:
        columns = [(spec.head_size, torch.int8), (1, torch.float32)] if spec.int8 else [(spec.head_size, dtype)]
        shape = 2, spec.heads, 0, PAGE_TOKENS
        super().__init__([torch.empty((*shape, width), dtype=kind, device=device) for width, kind in columns], axis=2)
        self.spec = spec
        self._hadamard = hadamard_on(device, spec.hadamard_size) if spec.int8 else None
        self._places: list[int] = []

    def grow(self, blocks: int) -> None:
        super().grow(blocks)
        self._places += range(len(self._places), self.blocks)

    def shrink(self, blocks: int) -> None:
        for page in range(min(blocks, self.blocks)):
            if self._places[page] >= blocks:
                self._swap(page, next(other for other in range(blocks, self.blocks) if self._places[other] < blocks))
        super().shrink(blocks)
        del self._places[blocks:]

    def parts(self, block: int) -> list[Tensor]:
        return super().parts(self._place(block))

    def rotated(self, x: Tensor) -> Tensor:
        """Into the basis that the entries are kept in, or back."""
        return x if self._hadamard is None else hadamard_transform(x, self._hadamard)

    def write(self, table: Sequence[int], position: int, entries: Tensor) -> None:
        """`entries` are `[keys or values, heads, tokens, head size]`."""
        parts = _quantize(self.rotated(entries)) if self.spec.int8 else [entries]
        spans = self._spans(table, position, position + entries.shape[2])
        for tensor, part in zip(self.tensors, parts, strict=True):
            for span, piece in zip(spans, part.split([len(span) for span in spans], dim=2), strict=True):
                tensor.flatten(2, 3)[:, :, span.start : span.stop] = piece

    def read(self, table: Sequence[int], start: int, end: int) -> Tensor:
        """Those positions, shaped as for `write` but still rotated."""
        spans = self._spans(table, start, end)
        parts = []
        for tensor in self.tensors:
            pieces = [tensor.flatten(2, 3)[:, :, span.start : span.stop] for span in spans]
            parts.append(pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=2))
        return parts[0] * parts[1] if self.spec.int8 else parts[0]

    def line_up(self, table: Sequence[int], start: int, end: int) -> None:
        """Moves the pages of those positions side by side: one copy now, in place of one in every `read`."""
        pages = table[start // PAGE_TOKENS : pages_for(end)]
        first = self._place(pages[0])
        if first + len(pages) > self.blocks:
            first = 0
        for place, page in enumerate(pages, first):
            if self._place(page) != place:
                self._swap(page, self._places.index(place))

    def _swap(self, page: int, other: int) -> None:
        for part, other_part in zip(self.parts(page), self.parts(other), strict=True):
            kept = part.clone()
            part.copy_(other_part)
            other_part.copy_(kept)
        self._places[page], self._places[other] = self._places[other], self._places[page]

    def _place(self, page: int) -> int:
        if not 0 <= page < len(self._places):
            raise ValueError(f"page {page} is outside a pool of {len(self._places)}")
        return self._places[page]

    def _spans(self, table: Sequence[int], start: int, end: int) -> list[range]:
        """Where those positions are among all pages' positions, in as few pieces as possible."""
        if len(table) < pages_for(end):
            raise ValueError(f"{end} positions do not fit a table of {len(table)} pages")
        spans: list[range] = []
        for index in range(start // PAGE_TOKENS, pages_for(end)):
            shift = (self._place(table[index]) - index) * PAGE_TOKENS
            low, high = max(start, index * PAGE_TOKENS) + shift, min(end, (index + 1) * PAGE_TOKENS) + shift
            if spans and spans[-1].stop == low:
                low = spans.pop().start
            spans.append(range(low, high))
        return spans


def _quantize(x: Tensor) -> list[Tensor]:
    scales = x.abs().amax(-1, keepdim=True) / 127
    return [(x / scales.clamp(min=1e-30)).round().to(torch.int8), scales]
