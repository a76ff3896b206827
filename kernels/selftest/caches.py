"""The cases of the KV cache: sequences that branch from one text, on shuffled pages that start as NaN."""

from collections.abc import Callable

import numpy as np

from chatui.kernels.cache_spec import NO_PAGE, PAGE_TOKENS, CacheSpec, first_visible_page, pages_for
from chatui.kernels.layouts import Floats
from chatui.kernels.ops import Bidirectional, Buffer, Chunk
from chatui.kernels.selftest.fixtures import CaseBuilder, normal

# After RoPE, a last bit's difference can round an int8 key to the next code, which is 1/127 of the head's largest
# element away. Queries of unit size pass on less than that to the scores, and so to the result.
INT8_STEP = 1 / 127


class PagedSequence:
    def __init__(self, length: int = 0, pages: list[int] | None = None) -> None:
        self.length, self.pages = length, pages or []


class PagedCache:
    """Does the engine's part: hands out pages, grows the pool, and copies a shared page before it is written."""

    def __init__(self, builder: CaseBuilder, spec: CacheSpec, bidirectional: Bidirectional = "none") -> None:
        self._bidirectional = bidirectional
        self.pool, self._builder, self._window = builder.ops.kv_cache(spec), builder, spec.window
        self._blocks = 0
        self._free: list[int] = []

    def add_pages(self, count: int) -> None:
        added = range(self._blocks, self._blocks + count)
        self._blocks += count
        self.pool.grow(self._blocks)
        not_a_number = np.full(self.pool.save(added[0]).size, 0xFF, np.uint8)
        for page in added:
            self.pool.load(page, not_a_number)
        self._free = self._builder.rng.permutation([*self._free, *added]).tolist()

    def branch(self, source: PagedSequence, length: int) -> PagedSequence:
        """Its last page keeps what `source` has beyond `length`."""
        pages = source.pages[: length // PAGE_TOKENS]
        if length % PAGE_TOKENS:
            shared, own = source.pages[len(pages)], self._take_page()
            if self._builder.pick(True, False):
                self.pool.copy(shared, own)
            else:
                self.pool.load(own, self.pool.save(shared))
            pages.append(own)
        return PagedSequence(length, pages)

    def extend(self, sequence: PagedSequence, tokens: int) -> Chunk:
        position = sequence.length
        sequence.length += tokens
        while len(sequence.pages) < pages_for(sequence.length):
            sequence.pages.append(self._take_page())
        dropped = first_visible_page(position, self._window)
        tables = {self._window: [NO_PAGE] * dropped + sequence.pages[dropped:]}
        return Chunk(tokens, position, tables, bidirectional=self._bidirectional)

    def _take_page(self) -> int:
        if not self._free:
            self.add_pages(3)
        return self._free.pop()


def attend(builder: CaseBuilder) -> None:
    _attend(builder, int8=False)


def attend_int8(builder: CaseBuilder) -> None:
    """No element is near a tie between two codes, so this needs no tolerance for rounding."""
    _attend(builder, int8=True)


def attend_with_sinks_and_softcap(builder: CaseBuilder) -> None:
    _attend(builder, int8=False, softcap=builder.pick(1.5, 1.5, 0.0), has_sinks=True)


def attend_bidirectionally(builder: CaseBuilder) -> None:
    _attend(builder, int8=False, softcap=builder.pick(0.0, 0.0, 1.5), bidirectional=builder.pick("all", "sliding"))


def attend_past_a_window(builder: CaseBuilder) -> None:
    _attend(builder, int8=False, has_sinks=builder.pick(False, True), windows=(5, 100))


def rotate_and_attend(builder: CaseBuilder) -> None:
    _rotate_and_attend(builder, int8=False)


def rotate_and_attend_int8(builder: CaseBuilder) -> None:
    _rotate_and_attend(builder, int8=True)


def _attend(
    builder: CaseBuilder,
    int8: bool,
    softcap: float = 0.0,
    has_sinks: bool = False,
    bidirectional: Bidirectional = "none",
    windows: tuple[int, ...] = (0, 0, 0, 1, 5, 100, 129),
) -> None:
    ops = builder.ops
    heads, group, size = builder.size(1, 3), builder.pick(1, 3, 4, 7), builder.pick(6, 24, 64, 80, 256)
    earlier, window = builder.pick(0, 2, 3, 5, 7) * 42 + builder.pick(0, 1), builder.pick(*windows)
    spec = CacheSpec(heads, size, window, int8)
    cache = PagedCache(builder, spec, bidirectional)
    keys, values = builder.buffer(heads * size), builder.buffer(heads * size)
    queries = builder.buffer(heads * group * size, builder.pick(1, 2 if int8 else 5))
    out, sinks = builder.buffer(heads * group * size), builder.constant(heads * group) if has_sinks else None

    def refill() -> None:
        for buffer in (keys, values):
            if int8:
                builder.write(buffer, _far_from_ties(builder, spec))
            else:
                builder.refill(buffer)

    def step() -> None:
        ops.store(cache.pool, keys, values)
        ops.attend(out, queries, cache.pool, size**-0.5, softcap, sinks)

    text, storing = PagedSequence(), ops.record(lambda: ops.store(cache.pool, keys, values))
    while text.length < earlier:
        refill()
        storing.run([cache.extend(text, min(ops.capacity, earlier - text.length))])
    _run_twice(builder, cache, text, step, refill)


def _rotate_and_attend(builder: CaseBuilder, int8: bool) -> None:
    ops, heads, group, size = builder.ops, builder.size(1, 2), builder.pick(1, 2), builder.pick(8, 24, 64)
    joined = builder.buffer(heads * size * (group + 2))
    keys, values, queries = (
        joined[:, : heads * size],
        joined[:, heads * size : 2 * heads * size],
        joined[:, 2 * heads * size :],
    )
    out, cache = builder.buffer(heads * group * size), PagedCache(builder, CacheSpec(heads, size, int8=int8))
    pairs = builder.pick(size // 2, size // 4)
    rope_table: Buffer = builder.float_buffer(np.ones((ops.capacity, 2 * pairs)))
    rotated = builder.pick((queries, keys), (queries, keys), (keys,), (keys, queries))

    def refill() -> None:
        builder.refill(joined)
        radians = normal(builder.rng, ops.capacity, pairs)
        ops.write(rope_table, np.hstack([np.cos(radians), np.sin(radians)]))

    def step() -> None:
        for x in rotated:
            ops.rotate(x, rope_table, size)
        ops.store(cache.pool, keys, values)
        ops.attend(out, queries, cache.pool, size**-0.5)

    _run_twice(builder, cache, PagedSequence(), step, refill)


def _run_twice(
    builder: CaseBuilder,
    cache: PagedCache,
    text: PagedSequence,
    operations: Callable[[], None],
    refill: Callable[[], None],
) -> None:
    """One recorded step on two mixes of `text` and its branches. The pool grows in between."""
    step, lengths = builder.ops.record(operations), builder.chunk_lengths()
    branches = [cache.branch(text, builder.size(0, text.length)) for _ in lengths[1:]]
    refill()
    step.run([cache.extend(sequence, tokens) for sequence, tokens in zip([text, *branches], lengths, strict=True)])
    builder.keep_results()
    cache.add_pages(2)
    lengths, sequences = builder.chunk_lengths(), [*branches, text]
    while len(sequences) < len(lengths):
        sequences.append(cache.branch(text, builder.size(0, text.length)))
    refill()
    step.run([cache.extend(sequence, tokens) for sequence, tokens in zip(sequences, lengths, strict=False)])


def _far_from_ties(builder: CaseBuilder, spec: CacheSpec) -> Floats:
    """Rows whose heads, once rotated, are near whole multiples of their scale. One head is all zeros."""
    rng, shape = builder.rng, (builder.ops.capacity, spec.heads, spec.head_size)
    codes = (40 * normal(rng, *shape)).round().clip(-126, 126) + rng.uniform(-0.15, 0.15, shape)
    codes[..., builder.size(0, spec.head_size - 1)] = builder.pick(-127, 127)
    scales = rng.uniform(0.01, 0.03, (*shape[:2], 1))
    scales[min(2, len(scales) - 1), 0] = 0
    # Sylvester's matrix has -1 where the row's and the column's numbers share an odd number of bits.
    numbers = range(spec.hadamard_size)
    signs = np.array([[(-1) ** (row & column).bit_count() for column in numbers] for row in numbers])
    rotated = (codes * scales).reshape(-1, len(signs)) @ signs / np.sqrt(len(signs))
    rows: Floats = rotated.reshape(shape[0], -1).astype(np.float32)
    return rows


CACHE_CASES = (
    attend,
    attend_int8,
    attend_with_sinks_and_softcap,
    attend_bidirectionally,
    attend_past_a_window,
    rotate_and_attend,
    rotate_and_attend_int8,
)
