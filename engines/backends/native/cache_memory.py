"""The pools behind a model's KV caches and recurrent states, and their growth within a budget."""

from collections.abc import Callable, Iterable, Mapping

from chatui.engines.backends.native.block_pool import BlockPool
from chatui.engines.hardware.out_of_memory import is_out_of_memory
from chatui.engines.models.allocator import DeviceAllocator
from chatui.kernels.cache_spec import PAGE_TOKENS

STATE = -1
"""The key of the recurrent states' pool. That of a pool of pages is its layers' window, or 0 for full attention."""
MIN_FREE_BYTES = 100_000_000

Tables = dict[int, list[int]]
"""A sequence's blocks in each pool: its page table, or under `STATE` its slot once it has one."""


class CacheMemory:
    def __init__(
        self, allocator: DeviceAllocator, bf16: bool, budget: int, free_ram: Callable[[], int] | None = None
    ) -> None:
        """`free_ram` is for pools in RAM, where the system would kill the process instead of refusing the memory."""
        self.pools: dict[int, BlockPool] = {}
        self.budget, self._free_ram = budget, free_ram
        for spec, cache in allocator.caches:
            self.pools.setdefault(spec.window, BlockPool()).add_layer(cache, PAGE_TOKENS * spec.token_bytes(bf16))
        for values, state in allocator.states:
            self.pools.setdefault(STATE, BlockPool()).add_layer(state, 4 * values)

    @property
    def used_bytes(self) -> int:
        return sum(pool.used * pool.block_bytes for pool in self.pools.values())

    def make_room(self, counts: Mapping[int, int], all_tables: Callable[[], Iterable[Tables]]) -> bool:
        """Make sure that this many blocks can be taken from each pool. Blocks may move, and `all_tables` follow."""
        pools = self.pools
        if self.used_bytes + sum(count * pools[key].block_bytes for key, count in counts.items()) > self.budget:
            return False
        new_bytes = sum(pools[key].untouched(count) * pools[key].block_bytes for key, count in counts.items())
        if new_bytes and self._free_ram and self._free_ram() < new_bytes + MIN_FREE_BYTES:
            return False
        try:
            if self._spare_bytes(counts) < 0:  # One pool holds room that another needs.
                for key, pool in pools.items():
                    pool.compact(tables[key] for tables in all_tables() if key in tables)
            for key, count in counts.items():
                if pools[key].used + count > pools[key].capacity:
                    _grow(pools[key], pools[key].used + count, self._spare_bytes(counts))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _spare_bytes(self, counts: Mapping[int, int]) -> int:
        """What is left of the budget if the pools grow by no more than they must."""
        pools = self.pools.items()
        return self.budget - sum(max(p.capacity, p.used + counts.get(key, 0)) * p.block_bytes for key, p in pools)


def _grow(pool: BlockPool, needed: int, spare_bytes: int) -> None:
    """It doubles where it can, because a GPU copies the pool and captures its graphs again each time."""
    doubled = max(needed, min(2 * pool.capacity, needed + spare_bytes // pool.block_bytes))
    try:
        pool.grow(doubled)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        for layer in pool.layers:
            layer.shrink(pool.capacity)
        pool.grow(needed)
