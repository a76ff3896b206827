"""The operations of `chatui.kernels.ops.Ops` as stages of a step. An operation fuses with those just before it."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from chatui.kernels.cuda import SHORT_STEP, attention, experts, products, recurrent, rotary, rowwise, unpack
from chatui.kernels.cuda.launch import Action
from chatui.kernels.cuda.matrices import CudaMatrix, place_matrix
from chatui.kernels.cuda.steps import Capture, Stage, TritonStep, capture_graph
from chatui.kernels.layouts import PANEL, Floats, Matrix
from chatui.kernels.ops import Activation, KvCache, Step
from chatui.kernels.reference.matrices import to_tensor
from chatui.kernels.reference.ops import TorchCache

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
        # All that changes from one step to the next: the position, then the tokens.
        self._inputs = torch.zeros(4 + capacity, dtype=torch.int32, device=device)
        self._position, self._ids = self._inputs[:1], self._inputs[4:]
        self._tokens: Sequence[int] = ()
        self._end = 0
        self._context = self._vocabulary = sys.maxsize
        self._stages: list[Stage] = []
        self._scratch: dict[tuple[object, ...], Tensor] = {}
        self._pinned = torch.empty(0)

    def close(self) -> None:
        self._scratch.clear()

    def buffer(self, width: int) -> Tensor:
        return torch.zeros((self.capacity, width), dtype=self.dtype, device=self.device)

    def float_buffer(self, rows: int, width: int) -> Tensor:
        return torch.zeros((rows, width), dtype=torch.float32, device=self.device)

    def constant(self, values: Floats) -> Tensor:
        return to_tensor(values).to(self.device, torch.float32).contiguous()

    def matrix(self, matrix: Matrix) -> CudaMatrix:
        return place_matrix(matrix, self.device, self.dtype)

    def kv_cache(self, heads: int, head_size: int, context: int) -> KvCache:
        self._context = min(self._context, context)
        return TorchCache(torch.empty((2, heads, context, head_size), dtype=self.dtype, device=self.device))

    def record(self, operations: Callable[[], None]) -> Step:
        stages = self._stages = []
        try:
            operations()
        finally:
            self._stages = []
        return TritonStep(self, stages)

    def set_tokens(self, ids: Sequence[int]) -> None:
        self._tokens = list(ids)

    @contextlib.contextmanager
    def running(self, count: int, position: int) -> Iterator[None]:
        self._end = position + count
        if not 1 <= count <= self.capacity:
            raise ValueError(f"{count} tokens do not fit buffers of {self.capacity} rows")
        if position < 0 or self._end > self._context:
            raise ValueError(f"{count} tokens at position {position} do not fit a context of {self._context}")
        if not all(0 <= token < self._vocabulary for token in self._tokens):
            raise ValueError("the kernels need token ids within the vocabulary")
        inputs = torch.tensor([position, 0, 0, 0, *self._tokens], dtype=torch.int32)
        with torch.cuda.device(self.device) if self._on_gpu else contextlib.nullcontext():
            # The driver takes its own copy of memory that is not pinned, so the next step cannot overtake this one.
            self._inputs[: len(inputs)].copy_(inputs, non_blocking=True)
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
        if self._pinned.numel() < wanted.numel():
            self._pinned = torch.empty(buffer.numel(), dtype=torch.float32, pin_memory=self._on_gpu)
        copied = self._pinned[: wanted.numel()].view(wanted.shape).copy_(wanted.float(), non_blocking=True)
        if self._on_gpu:
            torch.cuda.current_stream(self.device).synchronize()
        return copied.numpy()

    def write(self, buffer: Tensor, values: Floats) -> None:
        buffer[: len(values)] = to_tensor(values).to(self.device)

    def embed(self, out: Tensor, table: CudaMatrix) -> None:
        self._vocabulary = min(self._vocabulary, table.rows)
        self._add_stage(unpack.embed, out, self._ids, table)

    def norm(self, out: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> None:
        added = self._pop_stage_if(rowwise.elementwise, lambda formula, target, *_: formula == "add" and target is x)
        addend, factor = added[3:] if added else (None, 0.0)
        self._add_stage(rowwise.norm, out, x, weight, epsilon, addend, factor)

    def linear(self, x: Tensor, projections: Sequence[tuple[Tensor, CudaMatrix]]) -> None:
        for kind in dict.fromkeys((matrix.format, out.dtype) for out, matrix in projections):
            alike = [(out, matrix) for out, matrix in projections if (matrix.format, out.dtype) == kind]
            needs_slab = kind[0].bits and self.capacity >= products.slabs_from(x)
            slab = self._shared("slab", (products.SLAB_WEIGHTS if needs_slab else 0,), self.dtype)
            self._add_stage(products.linear, self._input(x, alike[0][1]), alike, slab, self.sm_count)

    def rotate(self, x: Tensor, rope_table: Tensor, head_size: int) -> None:
        self._context = min(self._context, len(rope_table))
        self._add_stage(rotary.rotate, x, rope_table, head_size, self._position)

    def store(self, cache: KvCache, keys: Tensor, values: Tensor) -> None:
        entries = cast(TorchCache, cache).entries
        queries = rope_table = None

        def rotates_keys(x: Tensor, _table: Tensor, head_size: int, _position: Tensor) -> bool:
            return x is keys and head_size == entries.shape[3] and not _overlap(keys, values)

        def rotates_queries(x: Tensor, table: Tensor, head_size: int, _position: Tensor) -> bool:
            is_apart = not _overlap(x, keys) and not _overlap(x, values)
            return table is rope_table and head_size == entries.shape[3] and is_apart

        if key_rotation := self._pop_stage_if(rotary.rotate, rotates_keys):
            rope_table = key_rotation[1]
            if query_rotation := self._pop_stage_if(rotary.rotate, rotates_queries):
                queries = query_rotation[0]
        self._add_stage(rotary.store, entries, keys, values, queries, rope_table, self._position)

    def attend(self, out: Tensor, queries: Tensor, cache: KvCache, scale: float, window: int = 0) -> None:
        entries = cast(TorchCache, cache).entries
        shape = attention.split_shape(queries, entries, window, self.sm_count)
        partials = self._shared("partials", (attention.partial_values(queries, shape),), torch.float32)

        def stage(count: int) -> Action | Sequence[Action]:
            if count <= SHORT_STEP:
                return attention.attend(out, queries, entries, scale, shape, partials, self._position, count)
            return partial(attention.attend_prefill, out[:count], queries[:count], entries, scale, window, self._end)

        self._stages.append(stage)

    def gate(self, out: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> None:
        self._add_stage(rowwise.elementwise, activation, out, gate, up, 0.0)

    def add(self, out: Tensor, x: Tensor, factor: float = 1.0) -> None:
        self._add_stage(rowwise.elementwise, "add", out, out, x, factor)

    def scale(self, out: Tensor, x: Tensor, factor: float) -> None:
        self._add_stage(rowwise.elementwise, "scale", out, x, x, factor)

    def softcap(self, out: Tensor, x: Tensor, cap: float) -> None:
        self._add_stage(rowwise.elementwise, "softcap", out, x, x, cap)

    def take_last(self, x: Tensor) -> None:
        self._stages.append(lambda count: rowwise.elementwise("scale", x, x[count - 1 :], x, 1.0, 1))

    def route(self, choice: Tensor, logits: Tensor, normalize: bool) -> None:
        self._add_stage(experts.route, choice, logits, normalize)

    def expert_linear(self, out: Tensor, x: Tensor, matrix: CudaMatrix, choice: Tensor, experts: int) -> None:
        if matrix.format.bits and matrix.rows % (experts * PANEL):
            raise ValueError(f"the kernels need packed experts in {PANEL}s of rows")
        queues = self._shared("queues", (experts, 1 + self.capacity), torch.int32)
        self._add_stage(products.expert_linear, out, self._input(x, matrix), matrix, choice, queues, self.sm_count)

    def combine(self, out: Tensor, x: Tensor, choice: Tensor) -> None:
        self._add_stage(experts.combine, out, x, choice)

    def convolve(self, out: Tensor, x: Tensor, taps: Tensor, history: Tensor, activation: Activation) -> None:
        self._add_stage(recurrent.convolve, out, x, taps, history, activation)

    def delta_rule(
        self,
        out: Tensor,
        qkv: tuple[Tensor, Tensor, Tensor],
        decay: Tensor,
        beta_logits: Tensor,
        *,
        rate: Tensor,
        decay_bias: Tensor,
        state: Tensor,
        key_heads: int,
    ) -> None:
        self._add_stage(recurrent.delta_rule, (out, *qkv, decay, beta_logits), rate, decay_bias, state, key_heads)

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

    def _input(self, x: Tensor, matrix: CudaMatrix) -> Tensor:
        if not matrix.format.rounds_per_token:
            return x
        rounded = self._shared("rounded", (self.capacity, x.shape[1]), self.dtype)
        self._add_stage(rowwise.round_to_int8, rounded, x, matrix.format.columns)
        return rounded


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Views of one buffer have the same rows, so their first rows tell."""
    return a.data_ptr() < b.data_ptr() + b[0].nbytes and b.data_ptr() < a.data_ptr() + a[0].nbytes
