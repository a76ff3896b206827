"""The operations of `chatui.kernels.ops.Ops` as stages of a step. An operation fuses with those just before it."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from chatui.kernels.cache_spec import CacheSpec
from chatui.kernels.cuda import (
    attention,
    experts,
    hadamard,
    prefill_attention,
    products,
    recurrent,
    reorder,
    rotary,
    rowwise,
    unpack,
)
from chatui.kernels.cuda.inputs import StepInputs, UsedPools
from chatui.kernels.cuda.launch import Action, power_of_two
from chatui.kernels.cuda.matrices import CudaMatrix, place_matrix
from chatui.kernels.cuda.pools import CacheShape, CudaCache, CudaPool
from chatui.kernels.cuda.steps import Capture, Stage, TritonStep, capture_graph
from chatui.kernels.layouts import PANEL, Floats, Matrix
from chatui.kernels.ops import Activation, Chunk, Constant, KvCache, RecurrentState, Step
from chatui.kernels.reference.matrices import to_tensor

INTERPRETER_SM_COUNT = 8


class TritonOps:
    """On the device `cpu`, the kernels need Triton's interpreter."""

    name = "triton"

    def __init__(
        self, capacity: int, device: str, dtype: torch.dtype, notice: Callable[[str], None] = lambda text: None
    ) -> None:
        self.capacity, self.device, self.dtype, self._notice = capacity, device, dtype, notice
        self._on_gpu = device != "cpu"
        self.capture: Capture | None = capture_graph if self._on_gpu else None
        self.sm_count = INTERPRETER_SM_COUNT
        if self._on_gpu:
            self.sm_count = torch.cuda.get_device_properties(device).multi_processor_count
        self._steps: weakref.WeakSet[TritonStep] = weakref.WeakSet()
        self._drop_graphs = partial(_drop_graphs, self._steps)
        self._inputs = StepInputs(capacity, device, self._drop_graphs)
        self._tokens: Sequence[int] = ()
        self._sends_inputs = True
        self._vocabulary = sys.maxsize
        # Of the step that is being recorded.
        self._stages: list[Stage] = []
        self._pools = UsedPools()
        self._scratch: dict[tuple[object, ...], Tensor] = {}
        self._pinned: dict[tuple[int, ...], Tensor] = {}

    def expect_single_products(self) -> None:
        """For a torch module's packed layers. A product reads no step inputs, and one launch needs no graph."""
        self.capture, self._sends_inputs = None, False

    def close(self) -> None:
        self._drop_graphs()
        self._scratch.clear()

    def buffer(self, width: int) -> Tensor:
        return torch.zeros((self.capacity, width), dtype=self.dtype, device=self.device)

    def float_buffer(self, rows: int, width: int) -> Tensor:
        return torch.zeros((rows, width), dtype=torch.float32, device=self.device)

    def constant(self, values: Floats) -> Tensor:
        return to_tensor(values).to(self.device, torch.float32).contiguous()

    def matrix(self, matrix: Matrix) -> CudaMatrix:
        return place_matrix(matrix, self.device, self.dtype)

    def kv_cache(self, spec: CacheSpec) -> KvCache:
        return CudaCache(spec, self.device, self.dtype, self._drop_graphs)

    def recurrent_state(self, rows: int, width: int) -> RecurrentState:
        return CudaPool([torch.empty((0, rows, width), dtype=torch.float32, device=self.device)], self._drop_graphs)

    def record(self, operations: Callable[[], None]) -> Step:
        try:
            operations()
            step = TritonStep(self, self._stages, self._pools)
        finally:
            self._stages, self._pools = [], UsedPools()
        self._steps.add(step)
        return step

    def set_tokens(self, ids: Sequence[int]) -> None:
        self._tokens = list(ids)

    @contextlib.contextmanager
    def running(self, chunks: Sequence[Chunk], pools: UsedPools) -> Iterator[None]:
        if not all(0 <= token < self._vocabulary for token in self._tokens):
            raise ValueError("the kernels need token ids within the vocabulary")
        with torch.cuda.device(self.device) if self._on_gpu else contextlib.nullcontext():
            if self._sends_inputs:
                self._inputs.send(chunks, self._tokens, pools)
            yield

    def try_capture(self, actions: Sequence[Action]) -> Sequence[Action]:
        if self.capture:
            try:
                return [self.capture(actions)]
            except Exception as error:
                self.capture = None
                cause = "".join(str(error).splitlines()[:1])
                self._notice(
                    f"A CUDA graph could not be captured ({cause}), so kernels start one by one, which is slower."
                )
        return actions

    def read(self, buffer: Tensor, rows: int) -> Floats:
        """The one place where the host waits for the GPU."""
        wanted = buffer[:rows]
        if buffer.shape not in self._pinned:  # One for each shape, so that a draft's logits leave a step's as they are.
            self._pinned[buffer.shape] = torch.empty(buffer.shape, dtype=torch.float32, pin_memory=self._on_gpu)
        copied = self._pinned[buffer.shape][:rows].copy_(wanted.float(), non_blocking=True)
        if self._on_gpu:
            torch.cuda.current_stream(self.device).synchronize()
        return copied.numpy()

    def write(self, buffer: Tensor, values: Floats) -> None:
        buffer[: len(values)].copy_(to_tensor(values), non_blocking=True)  # Not pinned, so the driver takes a copy.

    def embed(self, out: Tensor, table: CudaMatrix) -> None:
        self._vocabulary = min(self._vocabulary, table.rows)
        self._add_stage(unpack.embed, out, self._inputs, table)
        if table.format.rotation:
            self._add_stage(hadamard.transform, out, out, table.format.rotation.bit_length() - 1)

    def norm(self, out: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> None:
        added = self._pop_stage_if(rowwise.elementwise, lambda formula, target, *_: formula == "add" and target is x)
        addend, factor = added[3:] if added else (None, 0.0)
        self._add_stage(rowwise.norm, out, x, weight, epsilon, addend, factor)

    def linear(self, x: Tensor, projections: Sequence[tuple[Tensor, CudaMatrix]]) -> None:
        for same_input in _grouped(projections, _input_key):
            inputs = self._input(x, same_input[0][1])
            for alike in _grouped(same_input, lambda out, matrix: (matrix.format, out.dtype)):
                needs_slab = alike[0][1].format.bits and self.capacity >= products.slabs_from(x)
                slab = self._shared("slab", (products.SLAB_WEIGHTS if needs_slab else 0,), self.dtype)
                self._add_stage(products.linear, inputs, alike, slab, self.sm_count)

    def rotate(self, x: Tensor, rope_table: Tensor, head_size: int) -> None:
        self._add_stage(rotary.rotate, x, rope_table, head_size)

    def store(self, cache: KvCache, keys: Tensor, values: Tensor) -> None:
        shape = self._use_cache(cast(CudaCache, cache))
        queries = rope_table = None

        def rotates_keys(x: Tensor, _table: Tensor, head_size: int) -> bool:
            return x is keys and head_size == shape.size and not _overlap(keys, values)

        def rotates_queries(x: Tensor, table: Tensor, head_size: int) -> bool:
            is_apart = not _overlap(x, keys) and not _overlap(x, values)
            return table is rope_table and head_size == shape.size and is_apart

        if key_rotation := self._pop_stage_if(rotary.rotate, rotates_keys):
            rope_table = key_rotation[1]
            if query_rotation := self._pop_stage_if(rotary.rotate, rotates_queries):
                queries = query_rotation[0]
        self._add_stage(rotary.store, cache, shape, keys, values, queries, rope_table, self._inputs)

    def attend(
        self, out: Tensor, queries: Tensor, cache: KvCache, scale: float, softcap: float = 0.0, sinks: Constant = None
    ) -> None:
        pool, inputs, scoring = cast(CudaCache, cache), self._inputs, attention.Scoring(scale, softcap, sinks)
        shape = self._use_cache(pool)
        if shape.int8:
            rotated = self._shared("rotated", (self.capacity, queries.shape[1]), self.dtype)
            self._add_stage(hadamard.transform, rotated, queries, shape.hadamard_stages)
            queries = rotated
        splitting = attention.split_shape(queries, shape, self.sm_count)
        partials = self._shared("partials", (attention.partial_values(shape, splitting),), torch.float32)
        self._add_stage(attention.attend, out, queries, pool, (shape, splitting), scoring, partials, inputs)
        self._add_stage(prefill_attention.attend, out, queries, pool, shape, scoring, inputs)
        if shape.int8:
            self._add_stage(hadamard.transform, out, out, shape.hadamard_stages)

    def activate(self, out: Tensor, x: Tensor, activation: Activation) -> None:
        self._add_stage(rowwise.activation, out, x, activation)

    def gate(self, out: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> None:
        self._add_stage(rowwise.elementwise, activation, out, gate, up, 0.0)

    def clamped_swiglu(self, out: Tensor, gate: Tensor, up: Tensor, alpha: float, limit: float) -> None:
        self._add_stage(rowwise.clamped_swiglu, out, gate, up, alpha, limit)

    def copy_heads(self, out: Tensor, x: Tensor, heads: int, offset: int = 0) -> None:
        self._add_stage(rowwise.copy_heads, out, x, heads, offset)

    def add(self, out: Tensor, x: Tensor, factor: float = 1.0) -> None:
        self._add_stage(rowwise.elementwise, "add", out, out, x, factor)

    def scale(self, out: Tensor, x: Tensor, factor: float) -> None:
        self._add_stage(rowwise.elementwise, "scale", out, x, x, factor)

    def softcap(self, out: Tensor, x: Tensor, cap: float) -> None:
        self._add_stage(rowwise.elementwise, "softcap", out, x, x, cap)

    def gather(self, out: Tensor, x: Tensor) -> None:
        self._add_stage(rowwise.gather, out, x, self._inputs)

    def route(self, choice: Tensor, logits: Tensor, normalize: bool, sigmoid_bias: Constant = None) -> None:
        self._add_stage(experts.route, choice, logits, normalize, sigmoid_bias)

    def expert_linear(self, out: Tensor, x: Tensor, matrix: CudaMatrix, choice: Tensor, experts: int) -> None:
        if matrix.format.bits and matrix.rows % (experts * PANEL):
            raise ValueError(f"the kernels need packed experts in {PANEL}s of rows")
        queues = self._shared("queues", (experts, 1 + self.capacity), torch.int32)
        inputs = self._input(x, matrix, choice)
        self._add_stage(products.expert_linear, out, inputs, matrix, choice, queues, self.sm_count)

    def add_expert_bias(self, out: Tensor, bias: Tensor, choice: Tensor) -> None:
        self._add_stage(experts.add_bias, out, bias, choice)

    def combine(self, out: Tensor, x: Tensor, choice: Tensor) -> None:
        self._add_stage(experts.combine, out, x, choice)

    def convolve(
        self, out: Tensor, x: Tensor, taps: Tensor, bias: Tensor, history: RecurrentState, activation: Activation
    ) -> None:
        self._pools.states.add(cast(CudaPool, history))
        self._add_stage(recurrent.convolve, out, x, taps, bias, history, activation, self._inputs)

    def delta_rule(
        self,
        out: Tensor,
        qkv: tuple[Tensor, Tensor, Tensor],
        decay: Tensor,
        beta_logits: Tensor,
        *,
        rate: Tensor,
        decay_bias: Tensor,
        state: RecurrentState,
        key_heads: int,
    ) -> None:
        self._pools.states.add(cast(CudaPool, state))
        buffers = out, *qkv, decay, beta_logits
        self._add_stage(recurrent.delta_rule, buffers, rate, decay_bias, state, key_heads, self._inputs)

    def selective_scan(
        self,
        out: Tensor,
        xbc: tuple[Tensor, Tensor, Tensor],
        time_step: Tensor,
        *,
        head_constants: tuple[Tensor, Tensor, Tensor],
        state: RecurrentState,
        groups: int,
    ) -> None:
        self._pools.states.add(cast(CudaPool, state))
        self._add_stage(recurrent.selective_scan, (out, *xbc, time_step), head_constants, state, groups, self._inputs)

    def _use_cache(self, cache: CudaCache) -> CacheShape:
        spec, by_window = cache.spec, self._pools.caches
        by_window.setdefault(spec.window, set()).add(cache)
        padded_size, stages = power_of_two(spec.head_size, least=16), spec.hadamard_size.bit_length() - 1
        table = list(by_window).index(spec.window)
        return CacheShape(spec.heads, spec.head_size, padded_size, spec.window, spec.int8, stages, table)

    def _add_stage(self, plan: Callable[..., Action | Sequence[Action]], *arguments: object) -> None:
        self._stages.append(partial(plan, *arguments))

    def _pop_stage_if(self, plan: object, fits: Callable[..., bool]) -> tuple[Any, ...] | None:
        """Removes the last stage if it is of this kind and its arguments fit, and returns them."""
        last = self._stages[-1] if self._stages else None
        if not (isinstance(last, partial) and last.func is plan and fits(*last.args)):
            return None
        self._stages.pop()
        return last.args

    def _shared(self, purpose: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (purpose, shape, dtype) not in self._scratch:
            self._scratch[purpose, shape, dtype] = torch.empty(shape, dtype=dtype, device=self.device)
        return self._scratch[purpose, shape, dtype]

    def _input(self, x: Tensor, matrix: CudaMatrix, choice: Tensor | None = None) -> Tensor:
        if matrix.column_order is not None:
            pieces = 1 if choice is None else choice.shape[1] // 2
            reordered = self._shared("reordered", (self.capacity, pieces * matrix.format.columns), self.dtype)
            self._add_stage(reorder.reorder, reordered, x, matrix.column_order, choice)
            x = reordered
        if matrix.format.rotation:
            x = self._rotated(x, matrix.format.rotation)
        if not matrix.format.rounds_per_token:
            return x
        rounded = self._shared("rounded", (self.capacity, x.shape[1]), self.dtype)
        self._add_stage(rowwise.round_to_int8, rounded, x, matrix.format.columns)
        return rounded

    def _rotated(self, x: Tensor, rotation: int) -> Tensor:
        rotated = self._shared("rotated input", (self.capacity, x.shape[1]), self.dtype)
        self._add_stage(hadamard.transform, rotated, x, rotation.bit_length() - 1)
        return rotated


def _input_key(_: Tensor, matrix: CudaMatrix) -> object:
    """Equal for the matrices that `TritonOps._input` treats alike."""
    return id(matrix.column_order), matrix.format.rotation, matrix.format.rounds_per_token


def _grouped(
    projections: Sequence[tuple[Tensor, CudaMatrix]], key: Callable[[Tensor, CudaMatrix], object]
) -> Iterable[list[tuple[Tensor, CudaMatrix]]]:
    groups: dict[object, list[tuple[Tensor, CudaMatrix]]] = {}
    for projection in projections:
        groups.setdefault(key(*projection), []).append(projection)
    return groups.values()


def _drop_graphs(steps: Iterable[TritonStep]) -> None:
    for step in steps:
        step.drop_graphs()


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Views of one buffer have the same rows, so their first rows tell."""
    return a.data_ptr() < b.data_ptr() + b[0].nbytes and b.data_ptr() < a.data_ptr() + a[0].nbytes
