"""The operations of `chatui.kernels.ops.Ops`, which documents them, written as their maths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from chatui.kernels.cache_spec import CacheSpec
from chatui.kernels.layouts import Dense, Floats, Matrix
from chatui.kernels.ops import Activation, Chunk, Constant, KvCache, RecurrentState, Step
from chatui.kernels.reference.attention import explicit_attention, visible_positions
from chatui.kernels.reference.cache import TorchCache
from chatui.kernels.reference.matrices import DenseMatrix, PackedMatrix, TorchMatrix, to_tensor
from chatui.kernels.reference.pools import TorchPool, state_pool

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


@dataclass
class EagerStep:
    ops: "TorchOps"
    operations: Callable[[], None]

    def run(self, chunks: Sequence[Chunk]) -> None:
        self.ops.begin(chunks)
        self.operations()


class _Routing(NamedTuple):
    """A layer's choices, sorted by expert. Reading them waits for a GPU, so its three products share one reading."""

    choice: Tensor
    experts: list[int]
    counts: list[int]
    order: Tensor
    restoring: Tensor


def _routing(choice: Tensor, count: int) -> _Routing:
    numbers = choice[:count, : choice.shape[1] // 2].cpu().long().flatten()
    experts, counts = numbers.unique(return_counts=True)
    order = numbers.argsort(stable=True)
    return _Routing(
        choice, experts.tolist(), counts.tolist(), order.to(choice.device), order.argsort().to(choice.device)
    )


class TorchOps:
    """`rounds_activations` and `cache_dtype` let a test round where the C kernels do."""

    name = "torch"

    def __init__(
        self,
        capacity: int,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        cache_dtype: torch.dtype | None = None,
        rounds_activations: bool = False,
    ) -> None:
        self.capacity, self.device, self.dtype = capacity, device, dtype
        self.count = 0
        self.chunks: list[tuple[Chunk, slice]] = []  # Of the running step, each with its rows.
        self._cache_dtype = cache_dtype or dtype
        self._routing: _Routing | None = None
        self._rounds_activations = rounds_activations
        self._ids = torch.zeros(capacity, dtype=torch.long, device=device)

    def close(self) -> None:
        """Tensors are freed with their last reference."""

    def buffer(self, width: int) -> Tensor:
        return torch.empty((self.capacity, width), dtype=self.dtype, device=self.device)

    def float_buffer(self, rows: int, width: int) -> Tensor:
        return torch.zeros((rows, width), device=self.device)

    def constant(self, values: Floats) -> Tensor:
        return to_tensor(values).to(self.device)

    def matrix(self, matrix: Matrix) -> TorchMatrix:
        if isinstance(matrix, Dense):
            return DenseMatrix(matrix, torch.device(self.device), self.dtype)
        return PackedMatrix(matrix, torch.device(self.device), self._rounds_activations)

    def kv_cache(self, spec: CacheSpec) -> KvCache:
        return TorchCache(spec, self.device, self._cache_dtype)

    def recurrent_state(self, rows: int, width: int) -> RecurrentState:
        return state_pool(rows, width, self.device)

    def begin(self, chunks: Sequence[Chunk]) -> None:
        """The operations that follow act on these chunks."""
        self._routing = None
        self.count, self.chunks = 0, []
        for chunk in chunks:
            self.chunks.append((chunk, slice(self.count, self.count + chunk.tokens)))
            self.count += chunk.tokens

    def record(self, operations: Callable[[], None]) -> Step:
        return EagerStep(self, operations)

    def set_tokens(self, ids: Sequence[int]) -> None:
        self._ids[: len(ids)] = torch.tensor(ids)

    def read(self, buffer: Tensor, rows: int) -> Floats:
        return buffer[:rows].float().cpu().numpy()

    def write(self, buffer: Tensor, values: Floats) -> None:
        buffer[: len(values)] = to_tensor(values)

    def embed(self, out: Tensor, table: TorchMatrix) -> None:
        out[: self.count] = table.look_up(self._ids[: self.count])

    def norm(self, out: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> None:
        runs = x[: self.count].float().unflatten(1, (-1, weight.shape[-1]))
        out[: self.count] = (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + epsilon) * weight).flatten(1)

    def linear(self, x: Tensor, projections: Sequence[tuple[Tensor, TorchMatrix]]) -> None:
        for out, matrix in projections:
            out[: self.count] = matrix.multiply(x[: self.count], 0, matrix.rows)

    def rotate(self, x: Tensor, rope_table: Tensor, head_size: int) -> None:
        cosine, sine = rope_table[: self.count, None].chunk(2, dim=-1)
        rotary = x[: self.count].unflatten(1, (-1, head_size))[..., : rope_table.shape[1]]
        low, high = rotary.chunk(2, dim=-1)
        rotary.copy_(torch.cat([low * cosine - high * sine, high * cosine + low * sine], dim=-1))

    def store(self, cache: KvCache, keys: Tensor, values: Tensor) -> None:
        cache = cast(TorchCache, cache)
        for chunk, rows in self.chunks:
            by_head = torch.stack([keys[rows], values[rows]]).unflatten(2, (cache.spec.heads, -1)).transpose(1, 2)
            cache.write(chunk.page_tables[cache.spec.window], chunk.position, by_head)

    def attend(
        self, out: Tensor, queries: Tensor, cache: KvCache, scale: float, softcap: float = 0.0, sinks: Constant = None
    ) -> None:
        for chunk, rows in self.chunks:
            out[rows] = self._attend_chunk(chunk, queries[rows], cast(TorchCache, cache), scale, softcap, sinks)

    def _attend_chunk(
        self, chunk: Chunk, queries: Tensor, cache: TorchCache, scale: float, softcap: float, sinks: Tensor | None
    ) -> Tensor:
        window, end = cache.spec.window, chunk.position + chunk.tokens
        table, start = chunk.page_tables[window], max(0, chunk.position - window + 1) if window else 0
        if len(self.chunks) == 1:  # Several would move each other's pages at every step.
            cache.line_up(table, start, end)
        keys, values = cache.read(table, start, end)[:, None].to(self.dtype)
        by_head = cache.rotated(queries[None]).to(self.dtype).unflatten(2, (-1, keys.shape[-1])).transpose(1, 2)
        ahead = chunk.sees_ahead(window > 0)
        if softcap or sinks is not None:
            grouped = by_head[0].unflatten(0, (cache.spec.heads, -1))
            output = explicit_attention(grouped, keys[0], values[0], window, ahead, scale, softcap, sinks).flatten(0, 1)
        elif chunk.tokens == 1 or keys.is_mps:
            seen = (
                visible_positions(chunk.tokens, end - start, window, keys.device, ahead) if chunk.tokens > 1 else None
            )
            (output,) = functional.scaled_dot_product_attention(
                by_head, keys, values, seen, scale=scale, enable_gqa=True
            )
        else:  # With a mask, `enable_gqa` would take CUDA's math kernel, which holds all the scores at once.
            grouped = by_head[0].unflatten(0, (cache.spec.heads, -1))
            keys, values = (entries[0, :, None].expand(-1, grouped.shape[1], -1, -1) for entries in (keys, values))
            seen = visible_positions(chunk.tokens, end - start, window, keys.device, ahead)
            output = functional.scaled_dot_product_attention(grouped, keys, values, seen, scale=scale).flatten(0, 1)
        return cache.rotated(output.transpose(0, 1).flatten(1))

    def activate(self, out: Tensor, x: Tensor, activation: Activation) -> None:
        out[: self.count] = ACTIVATIONS[activation](x[: self.count])

    def gate(self, out: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> None:
        runs = up[: self.count].unflatten(1, (gate.shape[1], -1))
        out[: self.count] = (ACTIVATIONS[activation](gate[: self.count, :, None]) * runs).flatten(1)

    def clamped_swiglu(self, out: Tensor, gate: Tensor, up: Tensor, alpha: float, limit: float) -> None:
        gates, ups = gate[: self.count].float().clamp(max=limit), up[: self.count].float().clamp(-limit, limit)
        out[: self.count] = gates * torch.sigmoid(alpha * gates) * (ups + 1)

    def copy_heads(self, out: Tensor, x: Tensor, heads: int, offset: int = 0) -> None:
        target, source = (buffer[: self.count].unflatten(1, (heads, -1)) for buffer in (out, x))
        size = min(target.shape[2] - offset, source.shape[2])
        target[:, :, offset : offset + size] = source[:, :, :size]

    def add(self, out: Tensor, x: Tensor, factor: float = 1.0) -> None:
        out[: self.count].add_(x if x.dim() == 1 else x[: self.count], alpha=factor)

    def scale(self, out: Tensor, x: Tensor, factor: float) -> None:
        out[: self.count] = x[: self.count] * factor

    def softcap(self, out: Tensor, x: Tensor, cap: float) -> None:
        out[: self.count] = cap * torch.tanh(x[: self.count] / cap)

    def gather(self, out: Tensor, x: Tensor) -> None:
        taken = torch.cat([x[rows.stop - chunk.outputs : rows.stop] for chunk, rows in self.chunks])
        out[: len(taken)] = taken

    def route(self, choice: Tensor, logits: Tensor, normalize: bool, sigmoid_bias: Constant = None) -> None:
        if sigmoid_bias is None:
            ranking = scores = logits[: self.count].float().softmax(-1)
        else:
            scores = logits[: self.count].float().sigmoid()
            ranking = scores + sigmoid_bias
        numbers = ranking.topk(choice.shape[1] // 2).indices
        weights = scores.gather(1, numbers)
        if normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        choice[: self.count] = torch.cat([numbers.float(), weights], dim=1)
        self._routing = None

    def expert_linear(self, out: Tensor, x: Tensor, matrix: TorchMatrix, choice: Tensor, experts: int) -> None:
        chosen, rows = choice.shape[1] // 2, matrix.rows // experts
        if self._routing is None or self._routing.choice is not choice:
            self._routing = _routing(choice, self.count)
        _, experts_used, counts, order, restoring = self._routing
        slots = x[: self.count].reshape(-1, matrix.columns)
        by_expert = slots[order if len(slots) > self.count else order // chosen].split(counts)
        products = [
            matrix.multiply(inputs, expert * rows, (expert + 1) * rows)
            for expert, inputs in zip(experts_used, by_expert, strict=True)
        ]
        out[: self.count] = torch.cat(products)[restoring].view(self.count, -1)

    def add_expert_bias(self, out: Tensor, bias: Tensor, choice: Tensor) -> None:
        out[: self.count] += bias[choice[: self.count, : choice.shape[1] // 2].long()].flatten(1)

    def combine(self, out: Tensor, x: Tensor, choice: Tensor) -> None:
        weights = choice[: self.count, choice.shape[1] // 2 :, None]
        out[: self.count] = (x[: self.count].unflatten(1, (weights.shape[1], -1)) * weights).sum(1)

    def convolve(
        self, out: Tensor, x: Tensor, taps: Tensor, bias: Tensor, history: RecurrentState, activation: Activation
    ) -> None:
        for chunk, rows in self.chunks:
            (earlier,) = cast(TorchPool, history).parts(chunk.state_slot)
            inputs = torch.cat([earlier, x[rows].float()])
            out[rows] = ACTIVATIONS[activation]((inputs.unfold(0, len(taps), 1) * taps.T).sum(-1) + bias)
            for index in range(chunk.tokens - len(chunk.draft_slots), chunk.tokens):
                _save_before_draft(history, chunk, index, inputs[index : index + len(earlier)])
            earlier.copy_(inputs[chunk.tokens :])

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
        heads = len(rate)

        def unit_heads(x: Tensor) -> Tensor:
            x = x[: self.count].float().unflatten(1, (key_heads, -1)).repeat_interleave(heads // key_heads, dim=1)
            return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)

        queries, keys = unit_heads(qkv[0]), unit_heads(qkv[1])
        values = qkv[2][: self.count].float().unflatten(1, (heads, -1))
        decays = torch.exp(rate * functional.softplus(decay[: self.count].float() + decay_bias))
        betas = beta_logits[: self.count].float().sigmoid()
        for chunk, rows in self.chunks:
            (slot,) = cast(TorchPool, state).parts(chunk.state_slot)
            states = slot.unflatten(0, (heads, -1))  # [heads, key size, value size]
            for token in range(rows.start, rows.stop):
                _save_before_draft(state, chunk, token - rows.start, slot)
                states *= decays[token, :, None, None]
                key = keys[token, :, :, None]
                change = (values[token] - (states * key).sum(1)) * betas[token, :, None]
                states += key * change[:, None]
                out[token] = (states * queries[token, :, :, None]).sum(1).flatten() * keys.shape[-1] ** -0.5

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
        rate, step_bias, skip = head_constants
        heads = len(rate)

        def by_head(x: Tensor) -> Tensor:
            by_group: Tensor = x[: self.count].float().unflatten(1, (groups, -1, 1))
            return by_group.repeat_interleave(heads // groups, dim=1)

        x, b, c = xbc[0][: self.count].float().unflatten(1, (heads, -1)), by_head(xbc[1]), by_head(xbc[2])
        steps = functional.softplus(time_step[: self.count].float() + step_bias)
        decays, inputs = torch.exp(rate * steps), steps[:, :, None] * x
        for chunk, rows in self.chunks:
            (slot,) = cast(TorchPool, state).parts(chunk.state_slot)
            states = slot.unflatten(0, (heads, -1))  # [heads, state size, head size]
            for token in range(rows.start, rows.stop):
                _save_before_draft(state, chunk, token - rows.start, slot)
                states *= decays[token, :, None, None]
                states += b[token] * inputs[token, :, None]
                out[token] = ((states * c[token]).sum(1) + skip[:, None] * x[token]).flatten()


def _save_before_draft(state: RecurrentState, chunk: Chunk, index: int, values: Tensor) -> None:
    if (slot := chunk.draft_slot(index)) is not None:
        cast(TorchPool, state).parts(slot)[0].copy_(values)
