"""The operations of `chatui.kernels.ops.Ops` as records for C. C checks nothing, so every shape is checked here."""

from collections.abc import Callable, Sequence
from typing import cast, get_args

import numpy as np

from chatui.kernels.cache_spec import CacheSpec
from chatui.kernels.cpu import memory
from chatui.kernels.cpu.chunks import pack_chunks, pack_page_tables
from chatui.kernels.cpu.pools import CpuCache, CpuState
from chatui.kernels.cpu.program import Field, Program
from chatui.kernels.cpu.runtime import Runtime
from chatui.kernels.cpu.storage import CpuMatrix, place_matrix
from chatui.kernels.layouts import PANEL, ROW_MULTIPLE, Floats, Matrix, round_up
from chatui.kernels.ops import Activation, Chunk, Constant, KvCache, RecurrentState, Step

MAX_STATE_HEIGHT = 2048  # A tile of a head's state lies on the stack.


def require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"the kernels need {what}")


class RecordedStep:
    def __init__(self, ops: "CpuOps", program: Program) -> None:
        self._ops, self.program = ops, program
        self.code = b"".join(program.records)

    def run(self, chunks: Sequence[Chunk]) -> None:
        step = pack_chunks(self.program, chunks), pack_page_tables(self.program, chunks)
        require(self._ops.largest_id < self.program.vocabulary, "token ids within the vocabulary")
        self._ops.runtime.run(self.code, *step)


class CpuOps:
    device = "cpu"

    def __init__(self, capacity: int, runtime: Runtime, half_cache: bool = True) -> None:
        self.capacity, self.runtime, self.name = capacity, runtime, runtime.instruction_set
        self.largest_id = 0
        self._half_cache = half_cache
        self._ids = np.zeros(capacity, np.int32)
        self._arena = memory.Arena()
        self._program = Program()

    def close(self) -> None:
        self.runtime.close()

    def share_threads(self, other: "CpuOps") -> None:
        """For two models that take turns. With a pool each, one's idle threads would spin on the other's cores."""
        self.runtime.close()
        self.runtime = other.runtime

    def buffer(self, width: int) -> Floats:
        # An odd number of cache lines per row, so that rows do not evict each other.
        stride = round_up(width, PANEL) | PANEL
        return memory.zeros((self.capacity, stride), np.float32)[:, :width]

    def float_buffer(self, rows: int, width: int) -> Floats:
        return memory.zeros((rows, width), np.float32)

    def constant(self, values: Floats) -> Floats:
        return np.ascontiguousarray(values, np.float32)

    def matrix(self, matrix: Matrix) -> CpuMatrix:
        require(matrix.rows > 0, "a matrix with rows")
        require(matrix.columns > 0, "a matrix with columns")
        return place_matrix(matrix, self._arena)

    def kv_cache(self, spec: CacheSpec) -> KvCache:
        return CpuCache(spec, self._half_cache)

    def recurrent_state(self, rows: int, width: int) -> RecurrentState:
        return CpuState(rows, width)

    def record(self, operations: Callable[[], None]) -> Step:
        program = self._program = Program()
        try:
            operations()
        finally:
            self._program = Program()
        return RecordedStep(self, program)

    def set_tokens(self, ids: Sequence[int]) -> None:
        require(min(ids) >= 0, "token ids within the vocabulary")
        self._ids[: len(ids)] = ids
        self._ids[len(ids) :] = 0
        self.largest_id = max(ids)

    def read(self, buffer: Floats, rows: int) -> Floats:
        return buffer[:rows]

    def write(self, buffer: Floats, values: Floats) -> None:
        buffer[: len(values)] = values

    def embed(self, out: Floats, table: CpuMatrix) -> None:
        require(not table.column_orders, "an embedding whose columns are in order")
        self._program.vocabulary = min(self._program.vocabulary, table.rows)
        self._program.max_count = min(self._program.max_count, self.capacity)
        self._program.add("embed", *self._rows(out, table.columns), self._ids, *table.fields)

    def norm(self, out: Floats, x: Floats, weight: Floats, epsilon: float) -> None:
        size = weight.shape[-1]
        require(size > 0, "a norm with weights")
        require(x.shape[1] % size == 0, "a norm whose size divides the row")
        rows = *self._rows(out, x.shape[1]), *self._rows(x)
        if weight.ndim == 1:
            self._program.add("norm", *rows, _fixed(weight, size), size, 0, float(epsilon))
        else:
            self._program.add("norm", *rows, _fixed(weight, x.shape[1] // size, size), size, size, float(epsilon))

    def linear(self, x: Floats, projections: Sequence[tuple[Floats, CpuMatrix]]) -> None:
        for kind in dict.fromkeys(matrix.kind for _, matrix in projections):
            alike = [(out, matrix) for out, matrix in projections if matrix.kind == kind]
            require(all(matrix.columns == x.shape[1] for _, matrix in alike), "matrices as wide as their input")
            require(alike[0][1].column_orders <= 1, "one column order for a matrix")
            fields = [field for out, matrix in alike for field in (*self._rows(out, matrix.rows), *matrix.fields)]
            self._program.add("linear", *self._rows(x), len(alike), tail=fields)

    def rotate(self, x: Floats, rope_table: Floats, head_size: int) -> None:
        table_rows, rotary = self._rows(rope_table), rope_table.shape[1]
        require(0 < rotary <= head_size, "a RoPE table no wider than a head")
        require(rotary % 2 == 0, "a RoPE table with a sine for each cosine")
        require(x.shape[1] % head_size == 0, "whole heads to rotate")
        self._program.add("rotate", *self._rows(x), *table_rows, head_size)

    def store(self, cache: KvCache, keys: Floats, values: Floats) -> None:
        fields, width = self._cache(cache)
        self._program.add("store", *fields, *self._rows(keys, width), *self._rows(values, width))

    def attend(
        self, out: Floats, queries: Floats, cache: KvCache, scale: float, softcap: float = 0.0, sinks: Constant = None
    ) -> None:
        fields, key_width = self._cache(cache)
        require(queries.shape[1] % key_width == 0, "whole groups of query heads")
        if sinks is not None:
            _fixed(sinks, queries.shape[1] // cast(CpuCache, cache).spec.head_size)
        self._program.add("attend", *self._alike(out, queries), *fields, float(scale), float(softcap), sinks)

    def activate(self, out: Floats, x: Floats, activation: Activation) -> None:
        self._program.add("activate", *self._alike(out, x), get_args(Activation).index(activation))

    def gate(self, out: Floats, gate: Floats, up: Floats, activation: Activation) -> None:
        rows = *self._rows(out), *self._rows(gate), *self._rows(up, out.shape[1])
        require(out.shape[1] % gate.shape[1] == 0, "a gate whose width divides the row")
        self._program.add("gate", *rows, get_args(Activation).index(activation))

    def clamped_swiglu(self, out: Floats, gate: Floats, up: Floats, alpha: float, limit: float) -> None:
        self._program.add("clamped_swiglu", *self._alike(out, gate, up), float(alpha), float(limit))

    def copy_heads(self, out: Floats, x: Floats, heads: int, offset: int = 0) -> None:
        rows = *self._rows(out), *self._rows(x)
        require(heads > 0, "at least one head")
        require(out.shape[1] % heads == 0, "whole heads to copy into")
        require(x.shape[1] % heads == 0, "whole heads to copy")
        require(0 <= offset < out.shape[1] // heads, "an offset within a head")
        require(not np.shares_memory(out[0], x[0]), "another buffer to copy into")
        self._program.add("copy_heads", *rows, heads, offset)

    def add(self, out: Floats, x: Floats, factor: float = 1.0) -> None:
        width = out.shape[1]
        addend = (_fixed(x, width), 0, width) if x.ndim == 1 else self._rows(x, width)
        self._program.add("add", *self._rows(out), *addend, float(factor))

    def scale(self, out: Floats, x: Floats, factor: float) -> None:
        self._program.add("scale", *self._alike(out, x), float(factor))

    def softcap(self, out: Floats, x: Floats, cap: float) -> None:
        self._program.add("softcap", *self._alike(out, x), float(cap))

    def gather(self, out: Floats, x: Floats) -> None:
        rows = *self._checked_rows(out, x.shape[1]), *self._rows(x)
        require(not np.shares_memory(out[0], x[0]), "another buffer to gather into")
        self._program.max_outputs = min(self._program.max_outputs, len(out))
        self._program.add("gather", *rows)

    def route(self, choice: Floats, logits: Floats, normalize: bool, sigmoid_bias: Constant = None) -> None:
        require(_chosen(choice) <= logits.shape[1], "no more choices than experts")
        if sigmoid_bias is not None:
            _fixed(sigmoid_bias, logits.shape[1])
        self._program.add("route", *self._rows(choice), *self._rows(logits), normalize, sigmoid_bias)

    def expert_linear(self, out: Floats, x: Floats, matrix: CpuMatrix, choice: Floats, experts: int) -> None:
        chosen = _chosen(choice)
        require(experts > 0, "at least one expert")
        require(matrix.rows % (experts * ROW_MULTIPLE) == 0, f"experts in {ROW_MULTIPLE}s of rows")
        require(x.shape[1] in (matrix.columns, chosen * matrix.columns), "one input, or one for each expert")
        require(matrix.column_orders in (0, experts), "a column order for each expert")
        rows = *self._rows(out, chosen * matrix.rows // experts), *self._rows(x), *self._rows(choice)
        self._program.add("expert_linear", *rows, *matrix.fields, experts)

    def add_expert_bias(self, out: Floats, bias: Floats, choice: Floats) -> None:
        experts, width = len(bias), bias.shape[-1]
        require(experts > 0, "at least one expert")
        rows = *self._rows(out, _chosen(choice) * width), *self._rows(choice)
        self._program.add("add_expert_bias", *rows, _fixed(bias, experts, width), experts)

    def combine(self, out: Floats, x: Floats, choice: Floats) -> None:
        rows = *self._rows(out), *self._rows(x, _chosen(choice) * out.shape[1]), *self._rows(choice)
        self._program.add("combine", *rows)

    def convolve(
        self, out: Floats, x: Floats, taps: Floats, bias: Floats, history: RecurrentState, activation: Activation
    ) -> None:
        count, width = len(taps), x.shape[1]
        fixed = _fixed(taps, count, width), width, width, _fixed(bias, width), self._state(history, count - 1, width)
        self._program.add("convolve", *self._alike(out, x), *fixed, count, get_args(Activation).index(activation))

    def delta_rule(
        self,
        out: Floats,
        qkv: tuple[Floats, Floats, Floats],
        decay: Floats,
        beta_logits: Floats,
        *,
        rate: Floats,
        decay_bias: Floats,
        state: RecurrentState,
        key_heads: int,
    ) -> None:
        queries, keys, values = qkv
        heads = decay.shape[1]
        require(key_heads > 0, "at least one key head")
        require(heads > 0, "at least one value head")
        require(heads % key_heads == 0, "whole groups of value heads")
        require(keys.shape[1] % key_heads == 0, "whole key heads")
        require(values.shape[1] % heads == 0, "whole value heads")
        require(keys.shape[1] // key_heads <= MAX_STATE_HEIGHT, f"keys of at most {MAX_STATE_HEIGHT}")
        self._program.add(
            "delta_rule",
            *self._rows(out, values.shape[1]),
            *self._alike(queries, keys),
            *self._rows(values),
            *self._alike(decay, beta_logits),
            _fixed(rate, heads),
            _fixed(decay_bias, heads),
            self._state(state, heads * keys.shape[1] // key_heads, values.shape[1] // heads),
            key_heads,
        )

    def selective_scan(
        self,
        out: Floats,
        xbc: tuple[Floats, Floats, Floats],
        time_step: Floats,
        *,
        head_constants: tuple[Floats, Floats, Floats],
        state: RecurrentState,
        groups: int,
    ) -> None:
        x, b, c = xbc
        rows, heads = (*self._alike(out, x), *self._alike(b, c), *self._rows(time_step)), time_step.shape[1]
        require(groups > 0, "at least one group")
        require(heads % groups == 0, "whole groups of heads")
        require(b.shape[1] % groups == 0, "a B and a C for each group")
        require(x.shape[1] % heads == 0, "whole heads to scan")
        require(b.shape[1] // groups <= MAX_STATE_HEIGHT, f"a state size of at most {MAX_STATE_HEIGHT}")
        slots = self._state(state, heads * b.shape[1] // groups, x.shape[1] // heads)
        self._program.add("selective_scan", *rows, *(_fixed(each, heads) for each in head_constants), slots, groups)

    def _rows(self, buffer: Floats, width: int | None = None) -> tuple[Field, ...]:
        """All layers share a few buffers, so each is checked once. The program keeps it alive, and so its id unique."""
        program, key = self._program, (id(buffer), width)
        if key not in program.buffers:
            program.buffers[key] = self._checked_rows(buffer, width)
            program.max_count = min(program.max_count, len(buffer))
        return program.buffers[key]

    def _checked_rows(self, buffer: Floats, width: int | None) -> tuple[Field, ...]:
        require(buffer.dtype == np.float32, "a float32 buffer")
        require(buffer.ndim == 2, "a buffer with a row for each token")
        require(buffer.flags.writeable, "a writable buffer")
        require(buffer.size > 0, "a buffer that is not empty")
        require(buffer.strides[1] == buffer.itemsize, "contiguous rows")
        require(buffer.strides[0] % buffer.itemsize == 0, "rows that start on whole floats")
        require(width in (None, buffer.shape[1]), f"a buffer {width} wide, not {buffer.shape[1]}")
        return self._program.address_of(buffer), buffer.strides[0] // buffer.itemsize, buffer.shape[1]

    def _alike(self, *buffers: Floats) -> list[Field]:
        return [field for buffer in buffers for field in self._rows(buffer, buffers[0].shape[1])]

    def _cache(self, cache: KvCache) -> tuple[tuple[Field, ...], int]:
        """Its fields, and the width of a token's keys."""
        if not isinstance(cache, CpuCache):
            raise ValueError("the kernels need a KV cache of their own")
        spec = cache.spec
        sharing_a_table = self._program.caches.setdefault(spec.window, [])
        if cache not in sharing_a_table:
            sharing_a_table.append(cache)
        page_table = list(self._program.caches).index(spec.window)
        fields = cache.format, spec.heads, spec.head_size, spec.window, spec.hadamard_size, page_table, cache.header
        return fields, spec.heads * spec.head_size

    def _state(self, state: RecurrentState, rows: int, width: int) -> Field:
        if not isinstance(state, CpuState):
            raise ValueError("the kernels need a recurrent state of their own")
        require(state.shape == (rows, width), f"a state of shape {(rows, width)}, not {state.shape}")
        self._program.states.append(state)
        return state.header


def _fixed(values: Floats, *shape: int) -> Floats:
    """An array that does not grow with the step."""
    require(values.dtype == np.float32, "float32 values")
    require(values.flags.c_contiguous, "contiguous values")
    require(values.shape == shape, f"values of shape {shape}, not {values.shape}")
    return values


def _chosen(choice: Floats) -> int:
    require(choice.shape[1] % 2 == 0, "a weight for each chosen expert")
    return int(choice.shape[1]) // 2
