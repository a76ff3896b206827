"""A step's chunks and page tables as `program.h` describes them. C checks nothing, so every number is checked here."""

import struct
from collections.abc import Sequence

from chatui.kernels.cache_spec import first_visible_page, pages_for
from chatui.kernels.cpu.pools import CpuPool
from chatui.kernels.cpu.program import Program
from chatui.kernels.ops import MAX_DECODE_TOKENS, Chunk, written_slots

_NO_DRAFTS = (0,) * (MAX_DECODE_TOKENS - 1)


def pack_chunks(program: Program, chunks: Sequence[Chunk]) -> bytes:
    words: list[int] = []
    rows = output_rows = 0
    for chunk in chunks:
        tokens, position, _, state_slot, outputs, draft_slots, _ = chunk
        if tokens < 1:
            raise ValueError(f"a chunk needs at least one token, not {tokens}")
        if position < 0:
            raise ValueError(f"a chunk cannot start at position {position}")
        if not 0 <= outputs <= tokens:
            raise ValueError(f"a chunk of {tokens} tokens cannot have {outputs} outputs")
        words += rows, tokens, position, state_slot, outputs, len(draft_slots)
        words += (*draft_slots, *_NO_DRAFTS)[: len(_NO_DRAFTS)]
        words += chunk.sees_ahead(False), chunk.sees_ahead(True)
        rows += tokens
        output_rows += outputs
    if not 1 <= rows <= program.max_count:
        raise ValueError(f"a step of {rows} tokens does not fit buffers of {program.max_count} rows")
    if output_rows > program.max_outputs:
        raise ValueError(f"{output_rows} outputs do not fit a buffer of {program.max_outputs} rows")
    if program.states:
        _check_blocks("state slot", written_slots(chunks), program.states)
    return _packed(words)


def pack_page_tables(program: Program, chunks: Sequence[Chunk]) -> bytes:
    """Only the entries that the step can see; each table's origin is where its entry 0 would be."""
    origins: list[int] = []
    entries: list[int] = []
    origin_count = len(program.caches) * len(chunks)
    for window, caches in program.caches.items():
        start = len(entries)
        for chunk in chunks:
            table = chunk.page_tables.get(window, ())
            first, end = first_visible_page(chunk.position, window), pages_for(chunk.position + chunk.tokens)
            if len(table) < end:
                raise ValueError(f"a chunk needs a page table of {end} entries for window {window}, not {len(table)}")
            origins.append(origin_count + len(entries) - first)
            entries.extend(table[first:end])
        _check_blocks("page", entries[start:], caches)
    return _packed(origins + entries)


def _check_blocks(kind: str, numbers: list[int], pools: Sequence[CpuPool]) -> None:
    held = min([len(pool.blocks) for pool in pools])
    for number in min(numbers), max(numbers):
        if not 0 <= number < held:
            raise ValueError(f"there is no {kind} {number} in a pool of {held}")


def _packed(words: list[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)
