"""GPTQ calibration: quantizes each layer to int4 while a short text passes through, one layer in memory at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.messages import Message, Request, Role
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.hardware.cores_and_memory import compute_threads
from chatui.engines.models.allocator import DeviceAllocator
from chatui.engines.models.architecture import Architecture
from chatui.engines.models.checkpoints import family_template
from chatui.engines.models.decoder import Embedding, record_shapes
from chatui.engines.models.layers import Layer
from chatui.engines.models.rope import Rope
from chatui.engines.models.weights import Weights
from chatui.engines.quantization.gptq import HessianBlock, fit_int4, hessian_blocks
from chatui.engines.sources.model_files import ModelFiles
from chatui.engines.text.clock import Clock
from chatui.engines.text.prompt import build_prompt
from chatui.kernels.cache_spec import CacheSpec, pages_for
from chatui.kernels.layouts import Affine, Dense, Matrix, stack
from chatui.kernels.ops import Buffer, Chunk, KvCache, RecurrentState
from chatui.kernels.reference.matrices import TorchMatrix, to_tensor
from chatui.kernels.reference.ops import TorchOps

MAX_TOKENS = 4096
STAGE = "Calibrating to int4 (first load only)"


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


def calibrate(
    arch: Architecture, weights: Weights, ids: Sequence[int], options: LoadOptions, monitor: Monitor
) -> Iterator[tuple[str, Affine]]:
    """The layers' dense matrices as 4-bit ones, by name."""
    torch.set_num_threads(compute_threads(options.threads))
    ids = [token for token in ids if token < arch.vocabulary][: min(MAX_TOKENS, arch.max_context)]
    ops = _GptqOps(len(ids), monitor)
    windows = {spec.window for spec in record_shapes(arch).caches}
    ops.begin([Chunk(len(ids), page_tables=dict.fromkeys(windows, range(pages_for(len(ids)))))])
    ops.set_tokens(ids)
    allocator = _CalibrationAllocator(ops, weights)
    embedding = Embedding(allocator, arch)
    embedding.forward(ops)
    hidden = embedding.hidden
    del embedding
    for index in range(arch.layers):
        monitor.report(Progress(STAGE, index, arch.layers))
        Layer(allocator, arch, index).forward(ops, hidden)
        allocator.caches.clear()
        allocator.states.clear()
        yield from ops.fitted.items()
        ops.fitted.clear()


@dataclass
class _Unfitted:
    """A dense matrix, left as it was stored until its inputs are known."""

    name: str
    values: Tensor
    rows: int
    columns: int

    def look_up(self, ids: Tensor) -> Tensor:
        return self.values[ids]

    def multiply(self, x: Tensor, first: int, end: int) -> Tensor:
        return x @ self.values[first:end].float().T


class _CalibrationAllocator(DeviceAllocator):
    """What it hands out is ready for the one step that calibration runs: a whole text, from position 0."""

    def __init__(self, ops: TorchOps, weights: Weights) -> None:
        super().__init__(ops, weights)
        self._stored = weights

    def rope_table(self, rope: Rope) -> Buffer:
        table = super().rope_table(rope)
        self.ops.write(table, rope.table(0, self.ops.capacity))
        return table

    def kv_cache(self, spec: CacheSpec, owner: int | None = None) -> KvCache:
        cache = super().kv_cache(spec, owner)
        cache.grow(pages_for(self.ops.capacity))
        return cache

    def state(self, rows: int, width: int) -> RecurrentState:
        state = super().state(rows, width)
        state.grow(1)
        state.clear(0)
        return state

    def matrix(self, name: str, rows: int, columns: int) -> Any:
        matrix = self._stored.matrix(name, rows, columns)
        if isinstance(matrix, Dense):
            return _Unfitted(name, to_tensor(matrix.values), rows, columns)
        return self.ops.matrix(matrix)


class _GptqOps(TorchOps):
    """Runs GPTQ on each matrix when the forward pass reaches it, and so knows its inputs."""

    def __init__(self, capacity: int, monitor: Monitor) -> None:
        super().__init__(capacity)
        self.fitted: dict[str, Affine] = {}
        self._monitor = monitor

    def linear(self, x: Tensor, projections: Sequence[tuple[Tensor, TorchMatrix]]) -> None:
        blocks = hessian_blocks(x)
        for _, matrix in projections:
            self._fit(matrix, blocks)
        super().linear(x, projections)

    def expert_linear(self, out: Tensor, x: Tensor, matrix: TorchMatrix, choice: Tensor, experts: int) -> None:
        # One expert sees too few tokens for statistics of its own.
        self._fit(matrix, hessian_blocks(x.reshape(-1, matrix.columns)))
        super().expert_linear(out, x, matrix, choice, experts)

    def _fit(self, matrix: TorchMatrix, blocks: list[HessianBlock]) -> None:
        if not isinstance(matrix, _Unfitted):
            return
        pieces: list[Matrix] = []
        for rows in matrix.values.split(8192):
            self._monitor.check()
            pieces.append(fit_int4(rows, blocks))
        fitted = stack(pieces)
        assert isinstance(fitted, Affine)
        self.fitted[matrix.name] = fitted
