"""GPTQ calibration: quantizes each layer while a short text passes through, with one layer in memory at a time.

A matrix's product is taken with its quantized weights, so each is fitted to the inputs that it will really get.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib import resources
from itertools import cycle
from typing import Any, cast

import numpy as np

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.messages import Message, Request, Role
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware import Device, cpu_device
from chatui.engines.models.allocator import DeviceAllocator
from chatui.engines.models.architecture import Architecture
from chatui.engines.models.checkpoints import family_template
from chatui.engines.models.decoder import Embedding, Head, record_shapes
from chatui.engines.models.layers import Layer
from chatui.engines.models.rope import Rope
from chatui.engines.models.weights import Weights
from chatui.engines.quantization.bit_widths import head_name, layer_of
from chatui.engines.sources.model_files import ModelFiles
from chatui.engines.text.clock import Clock
from chatui.engines.text.prompt import build_prompt
from chatui.kernels.cache_spec import CacheSpec, pages_for
from chatui.kernels.effects import EFFECTS
from chatui.kernels.layouts import Floats, Matrix
from chatui.kernels.ops import Buffer, Chunk, KvCache, Ops, RecurrentState

MAX_TOKENS = 4096
PIECE_TOKENS = (
    512  # The text runs as several sequences, since attention over one long one would take a third of the time.
)
_WIDEST_ACTIVATION, _ACTIVATION_BUFFERS, _WORKSPACE_BYTES = 32768, 6, 1_000_000_000

Observe = Callable[[Sequence[str], Floats], Iterable[Matrix]]
"""Gets the names of some matrices and the inputs that they share, and gives the matrices to multiply by."""


def calibration_tokens(files: ModelFiles) -> list[int]:
    """The calibration text, as a chat in the model's own template."""
    text = resources.files("chatui.assets").joinpath("calibration.txt").read_text(encoding="utf-8")
    roles: tuple[Role, Role] = ("user", "assistant")
    messages = tuple(Message(role, turn.strip()) for role, turn in zip(cycle(roles), text.split("=====")))
    tokenizer = files.tokenizer
    try:
        template = files.own_template(Monitor(), family_template(files))
        return list(build_prompt(Request(messages=messages), template, tokenizer, 1 << 20, Clock()).ids)
    except ChatuiError:  # A broken template is reported when the user chats; they may have named another.
        return tokenizer.start_ids + tokenizer.encode(text)


def calibration_device(shapes: Mapping[str, tuple[int, int]], gpu: Device | None, threads: int | None) -> Device:
    """For the forward pass, in float32: the CUDA GPU that will run the model, if a layer fits there easily."""
    layer_weights = sum(rows * columns for name, (rows, columns) in shapes.items() if layer_of(name) in (0, 1))
    widest = max(min(shape[0], _WIDEST_ACTIVATION) for name, shape in shapes.items() if layer_of(name) is not None)
    needed = layer_weights + _ACTIVATION_BUFFERS * 4 * MAX_TOKENS * widest + _WORKSPACE_BYTES
    if gpu and gpu.backend.name == "cuda" and gpu.free_bytes > needed:
        return replace(gpu, kernels="torch", bf16=False)
    return cpu_for_calibration(threads)


def cpu_for_calibration(threads: int | None) -> Device:
    return cpu_device(LoadOptions(threads=threads, bf16=False), Monitor())


def run_layers(
    arch: Architecture, weights: Weights, ids: Sequence[int], observe: Observe, device: Device, monitor: Monitor
) -> Iterator[None]:
    """Yields after each layer, and after the head. `weights` gives the embeddings and the vectors."""
    ids, chunks = _in_pieces(arch, [token for token in ids if token < arch.vocabulary][:MAX_TOKENS])
    with closing(device.open(len(ids))) as device_ops:
        ops = cast(Ops, _ObservedOps(device_ops, chunks, ids, observe, weights))
        allocator = _CalibrationAllocator(device_ops, weights, chunks)
        embedding = Embedding(allocator, arch)
        embedding.forward(ops)
        for index in range(arch.layers):
            monitor.check()
            Layer(allocator, arch, index).forward(ops, embedding.hidden)
            allocator.caches.clear()
            allocator.states.clear()
            yield
        final = Head(allocator, arch, embedding).norm.forward(ops, embedding.hidden)
        observe([head_name(arch)], device_ops.read(final, len(ids)))
        yield


def _in_pieces(arch: Architecture, text: list[int]) -> tuple[list[int], list[Chunk]]:
    """Each piece begins with the text's first token, which attention leans on."""
    size, windows = min(PIECE_TOKENS, arch.max_context), {spec.window for spec in record_shapes(arch).caches}
    pieces = [[text[0], *text[start : start + size - 1]] for start in range(1, max(len(text), 2), max(size - 1, 1))]
    chunks = []
    for index, piece in enumerate(pieces):
        pages = range(index * pages_for(size), (index + 1) * pages_for(size))
        chunks.append(Chunk(len(piece), page_tables=dict.fromkeys(windows, pages), state_slot=index))
    return [token for piece in pieces for token in piece], chunks


@dataclass(frozen=True)
class _Unread:
    """A matrix that is left on disk until the forward pass reaches it."""

    name: str
    rows: int
    columns: int


class _CalibrationAllocator(DeviceAllocator):
    """What it hands out is ready for the one step that calibration runs: these chunks, each from position 0."""

    def __init__(self, ops: Ops, weights: Weights, chunks: Sequence[Chunk]) -> None:
        super().__init__(ops, weights)
        self._chunks = chunks

    def rope_table(self, rope: Rope) -> Buffer:
        is_new = rope not in self.rope_tables
        table = super().rope_table(rope)
        if is_new:
            self.ops.write(table, np.concatenate([rope.table(0, chunk.tokens) for chunk in self._chunks]))
        return table

    def kv_cache(self, spec: CacheSpec, owner: int | None = None) -> KvCache:
        cache = super().kv_cache(spec, owner)
        cache.grow(len(self._chunks) * pages_for(PIECE_TOKENS))
        return cache

    def state(self, rows: int, width: int) -> RecurrentState:
        state = super().state(rows, width)
        state.grow(len(self._chunks))
        for chunk in self._chunks:
            state.clear(chunk.state_slot)
        return state

    def matrix(self, name: str, rows: int, columns: int) -> _Unread:
        return _Unread(name, rows, columns)


class _ObservedOps:
    """Runs each operation at once, and shows `observe` the inputs of every product first."""

    def __init__(self, ops: Ops, chunks: Sequence[Chunk], ids: list[int], observe: Observe, weights: Weights) -> None:
        self._ops, self._chunks, self._ids, self._observe, self._weights = ops, chunks, ids, observe, weights

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in EFFECTS:
            raise AttributeError(name)
        return lambda *arguments, **keywords: self._run(name, *arguments, **keywords)

    def embed(self, out: Buffer, table: _Unread) -> None:
        stored = self._weights.matrix(table.name, table.rows, table.columns)
        self._ops.write(out, stored.take_rows(np.array(self._ids)).expand())

    def linear(self, x: Buffer, projections: Sequence[tuple[Buffer, _Unread]]) -> None:
        outs, unread = zip(*projections, strict=True)
        self._run("linear", x, list(zip(outs, self._placed(unread, x), strict=True)))

    def expert_linear(self, out: Buffer, x: Buffer, matrix: _Unread, choice: Buffer, experts: int) -> None:
        # One expert sees too few tokens for statistics of its own.
        self._run("expert_linear", out, x, *self._placed([matrix], x), choice, experts)

    def _placed(self, unread: Sequence[_Unread], x: Buffer) -> list[Any]:
        inputs = self._ops.read(x, len(self._ids)).reshape(-1, unread[0].columns)
        return [self._ops.matrix(matrix) for matrix in self._observe([each.name for each in unread], inputs)]

    def _run(self, name: str, *arguments: Any, **keywords: Any) -> None:
        self._ops.record(lambda: getattr(self._ops, name)(*arguments, **keywords)).run(self._chunks)
