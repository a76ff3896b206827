"""A paged sequence as named arrays, for the prefix cache's disk tier."""

from collections.abc import Iterator, Mapping

import msgspec
import numpy as np
from numpy.typing import NDArray

from chatui.engines.backends.native.cache_memory import Tables
from chatui.engines.backends.native.paged_cache import PagedCache, PagedSequence, blocks_of
from chatui.kernels.cache_spec import NO_PAGE

SAVED_SNAPSHOTS = 2


class _Layout(msgspec.Struct):
    """Each layer's array has a row for each block that these tables name, in rising order."""

    length: int
    long_rope: bool
    tables: Tables
    snapshots: dict[int, Tables]

    def blocks(self) -> Tables:
        return {key: sorted(found) for key, found in blocks_of([self.tables, *self.snapshots.values()]).items()}


def to_arrays(cache: PagedCache, sequence: PagedSequence) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    snapshots = dict(list(sequence.snapshots.items())[-SAVED_SNAPSHOTS:])
    layout = _Layout(len(sequence.ids), sequence.long_rope, sequence.tables, snapshots)
    yield "layout", np.frombuffer(msgspec.json.encode(layout), np.uint8)
    for key, blocks in layout.blocks().items():
        for index, layer in enumerate(cache.pools[key].layers):
            yield f"pool.{key}.{index}", np.array([layer.save(block) for block in blocks], np.uint8)


def from_arrays(cache: PagedCache, arrays: Mapping[str, NDArray[np.uint8]], ids: list[int]) -> PagedSequence | None:
    layout = msgspec.json.decode(arrays["layout"].tobytes(), type=_Layout)
    if layout.length != len(ids):
        raise ValueError("the saved state has another length")
    if layout.tables.keys() != cache.pools.keys():
        raise ValueError("the saved state belongs to other layers")
    saved = layout.blocks()
    if not cache.make_room({key: len(blocks) for key, blocks in saved.items()}):
        return None
    taken = {key: [cache.pools[key].take() for _ in blocks] for key, blocks in saved.items()}
    numbers = {key: {NO_PAGE: NO_PAGE, **dict(zip(saved[key], taken[key], strict=True))} for key in saved}

    def renumbered(tables: Tables) -> Tables:
        return cache.retained({key: [numbers[key][block] for block in table] for key, table in tables.items()})

    try:
        for key, blocks in taken.items():
            for index, layer in enumerate(cache.pools[key].layers):
                for block, row in zip(blocks, arrays[f"pool.{key}.{index}"], strict=True):
                    layer.load(block, row)
        sequence = cache.new_sequence(layout.long_rope)
        sequence.ids, sequence.tables = list(ids), renumbered(layout.tables)
        sequence.snapshots = {length: renumbered(tables) for length, tables in layout.snapshots.items()}
    finally:
        cache.release(taken)
    return sequence
