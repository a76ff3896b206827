"""All that changes from one step to the next. Kernels read it from the GPU, so one graph serves any mix of chunks.

It is one array of int32, sent in one copy: a record for each row of the step, and then the chunks' page tables.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import triton.language as tl

from chatui.kernels.cache_spec import first_visible_page, pages_for
from chatui.kernels.cuda import SHORT_STEP
from chatui.kernels.cuda.launch import jit
from chatui.kernels.cuda.pools import CudaCache, CudaPool
from chatui.kernels.ops import Chunk, written_slots

# Record i describes row i,
TOKEN = tl.constexpr(0)
POSITION = tl.constexpr(1)
TABLES_START = tl.constexpr(2)
TABLE_LENGTH = tl.constexpr(3)
# and chunk i, which has no tokens if there is none,
CHUNK_ROW = tl.constexpr(4)
CHUNK_TOKENS = tl.constexpr(5)
CHUNK_SLOT = tl.constexpr(6)
# and names the i-th row of the short chunks, and the i-th that `gather` takes, or -1.
SHORT_ROW = tl.constexpr(7)
GATHERED_ROW = tl.constexpr(8)
# Then comes the slot for the recurrent state from before row i, or -1,
DRAFT_SLOT = tl.constexpr(9)
# and the last position that it sees, with full attention and with a sliding window.
LATEST_IN_FULL = tl.constexpr(10)
LATEST_IN_SLIDING = tl.constexpr(11)
RECORD_SIZE = tl.constexpr(12)

FIRST_TABLE_ENTRIES = 1 << 14  # Two million positions. Beyond that, the array grows.


@jit
def read_field(inputs: tl.tensor, record: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(inputs + record * RECORD_SIZE + FIELD)


@jit
def page_table(inputs: tl.tensor, row: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    return inputs + read_field(inputs, row, TABLES_START) + NUMBER * read_field(inputs, row, TABLE_LENGTH)


@dataclass
class UsedPools:
    """Those of one recorded step. The caches are by window, in the order of each chunk's tables."""

    caches: dict[int, set[CudaCache]] = field(default_factory=dict)
    states: set[CudaPool] = field(default_factory=set)


class StepInputs:
    """`before_moving` must drop every graph and launch that has the address of `array`."""

    def __init__(self, capacity: int, device: str, before_moving: Callable[[], None]) -> None:
        self.array = torch.zeros(capacity * RECORD_SIZE.value + FIRST_TABLE_ENTRIES, dtype=torch.int32, device=device)
        self._capacity, self._before_moving = capacity, before_moving
        # What the host needs for the grids of a long step. Those of a short step depend on its row count alone.
        self.chunks = self.short_rows = 0
        self.long_chunks: list[tuple[int, Chunk]] = []  # Each after its first row.

    def send(self, chunks: Sequence[Chunk], tokens: Sequence[int], pools: UsedPools) -> None:
        """Refuses a step that would leave its memory, since the kernels check nothing."""
        count = self._check_rows(chunks)
        _check_slots(chunks, pools)
        pool_sizes = {window: min(cache.blocks for cache in caches) for window, caches in pools.caches.items()}
        records = np.zeros((count, RECORD_SIZE.value), np.int32)
        tables: list[int] = []
        short_rows: list[int] = []
        gathered: list[int] = []
        self.long_chunks, first = [], 0
        for index, chunk in enumerate(chunks):
            end, chunk_end = first + chunk.tokens, chunk.position + chunk.tokens
            records[first:end, POSITION.value] = range(chunk.position, chunk_end)
            for latest, is_sliding in ((LATEST_IN_FULL, False), (LATEST_IN_SLIDING, True)):
                sees_ahead = chunk.sees_ahead(is_sliding)
                records[first:end, latest.value] = chunk_end - 1 if sees_ahead else records[first:end, POSITION.value]
            records[first:end, TABLES_START.value] = records.size + len(tables)
            records[first:end, TABLE_LENGTH.value] = pages_for(chunk_end)
            records[index, CHUNK_ROW.value : CHUNK_SLOT.value + 1] = first, chunk.tokens, chunk.state_slot
            records[first:end, DRAFT_SLOT.value] = -1
            if pools.states:
                records[end - len(chunk.draft_slots) : end, DRAFT_SLOT.value] = chunk.draft_slots
            for window, pool_size in pool_sizes.items():
                tables += _checked_table(chunk, window, pool_size)
            if chunk.tokens <= SHORT_STEP:
                short_rows += range(first, end)
            else:
                self.long_chunks.append((first, chunk))
            gathered += range(end - chunk.outputs, end)
            first = end
        records[: len(tokens), TOKEN.value] = tokens[:count]
        records[: len(short_rows), SHORT_ROW.value] = short_rows
        records[:, GATHERED_ROW.value] = gathered + [-1] * (count - len(gathered))
        self.chunks, self.short_rows = len(chunks), len(short_rows)
        self._copy(torch.from_numpy(np.concatenate([records.ravel(), np.array(tables, np.int32)])))

    def _check_rows(self, chunks: Sequence[Chunk]) -> int:
        count = sum(chunk.tokens for chunk in chunks)
        if not 1 <= count <= self._capacity:
            raise ValueError(f"{count} tokens do not fit buffers of {self._capacity} rows")
        for tokens, position, _, _, outputs, *_ in chunks:
            if tokens < 1 or position < 0 or not 0 <= outputs <= tokens:
                raise ValueError(f"a chunk cannot have {tokens} tokens at position {position}, with {outputs} outputs")
        return count

    def _copy(self, values: torch.Tensor) -> None:
        if len(values) > len(self.array):
            self._before_moving()
            self.array = self.array.new_zeros(2 * len(values))
        # The driver takes its own copy of memory that is not pinned, so the next step cannot overtake this one.
        self.array[: len(values)].copy_(values, non_blocking=True)


def _check_slots(chunks: Sequence[Chunk], pools: UsedPools) -> None:
    if pools.states:
        slots, size = written_slots(chunks), min(state.blocks for state in pools.states)
        if min(slots) < 0 or max(slots) >= size:
            raise ValueError(f"a state slot is outside a pool of {size}")


def _checked_table(chunk: Chunk, window: int, pool_size: int) -> Sequence[int]:
    end = chunk.position + chunk.tokens
    table = chunk.page_tables.get(window, ())[: pages_for(end)]
    if len(table) < pages_for(end):
        raise ValueError(f"{end} positions do not fit a table of {len(table)} pages")
    visible = table[first_visible_page(chunk.position, window) :]
    if min(visible) < 0 or max(visible) >= pool_size:
        raise ValueError(f"a page is outside a pool of {pool_size}")
    return table
