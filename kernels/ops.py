"""The operations that a forward pass is written against, and that each device carries out in its own way.

A buffer has a row for each token of a step, and `buffer[:, a:b]` is a view of some of its columns. An operation acts
on the rows of the step that is running, whose token count and first position it learns only then. That is what lets a
device record a step once and replay it.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from chatui.kernels.layouts import Floats, Matrix

# Each device has its own types for these; a forward pass only hands them back.
Buffer = Any
Constant = Any
DeviceMatrix = Any

Activation = Literal["silu", "gelu", "relu2", "sigmoid", "identity"]

MAX_DECODE_TOKENS = 12  # A token and its drafts.
MAX_HEAD_SIZE = 512  # The widest attention head that every device's kernels take.


class KernelFailure(Exception):
    """A kernel did not compile or start."""


class KvCache(Protocol):
    def save(self, length: int) -> NDArray[np.uint8]:
        """The first `length` positions, in a form that only the same kind of cache can load."""

    def load(self, saved: NDArray[np.uint8], length: int) -> None: ...


class Step(Protocol):
    def run(self, count: int, position: int) -> None: ...


class Ops(Protocol):
    @property
    def name(self) -> str:
        """Which kernels these are, such as `avx2` or `torch`."""

    @property
    def device(self) -> str: ...

    @property
    def capacity(self) -> int:
        """The most tokens that one step can take."""

    def close(self) -> None: ...

    # Memory, taken while a model loads.

    def buffer(self, width: int) -> Buffer:
        """`capacity` rows in the device's working precision."""

    def float_buffer(self, rows: int, width: int) -> Buffer:
        """Zeros in float32: for logits, routing choices and recurrent states."""

    def constant(self, values: Floats) -> Constant: ...

    def matrix(self, matrix: Matrix) -> DeviceMatrix: ...

    def kv_cache(self, heads: int, head_size: int, context: int) -> KvCache: ...

    # Between steps.

    def record(self, operations: Callable[[], None]) -> Step:
        """`operations` calls those below, and may be called now or at every run."""

    def set_tokens(self, ids: Sequence[int]) -> None: ...

    def read(self, buffer: Buffer, rows: int) -> Floats:
        """The first rows, on the host; valid until the next step."""

    def write(self, buffer: Buffer, values: Floats) -> None:
        """Set the first rows."""

    # Within a step. `out` may be the same as an input, except in the products and in attention.

    def embed(self, out: Buffer, table: DeviceMatrix) -> None:
        """The rows of `table` that the tokens name."""

    def norm(self, out: Buffer, x: Buffer, weight: Constant, epsilon: float) -> None:
        """RMS norm over each run of `len(weight)` columns."""

    def linear(self, x: Buffer, projections: Sequence[tuple[Buffer, DeviceMatrix]]) -> None:
        """out = x · matrixᵀ for each (out, matrix)."""

    def rotate(self, x: Buffer, rope_table: Constant, head_size: int) -> None:
        """RoPE in place. `rope_table[position]` is n cosines, then n sines; a head's element i pairs with i + n."""

    def store(self, cache: KvCache, keys: Buffer, values: Buffer) -> None: ...

    def attend(self, out: Buffer, queries: Buffer, cache: KvCache, scale: float, window: int = 0) -> None:
        """Causal attention over the cache, which already holds this step; over its last `window` positions if set."""

    def gate(self, out: Buffer, gate: Buffer, up: Buffer, activation: Activation) -> None:
        """out = activation(gate) * up; `gelu` is the tanh form."""

    def add(self, out: Buffer, x: Buffer | Constant, factor: float = 1.0) -> None:
        """out += x * factor; a constant is one row for all tokens."""

    def scale(self, out: Buffer, x: Buffer, factor: float) -> None: ...

    def softcap(self, out: Buffer, x: Buffer, cap: float) -> None:
        """out = cap * tanh(x / cap)"""

    def take_last(self, x: Buffer) -> None:
        """Copy the last token's row to the first row."""

    def route(self, choice: Buffer, logits: Buffer, normalize: bool) -> None:
        """choice = the k best experts, best first, then their softmax weights: among those k if `normalize`."""

    def expert_linear(self, out: Buffer, x: Buffer, matrix: DeviceMatrix, choice: Buffer, experts: int) -> None:
        """A product with each chosen expert's rows. `x` is one input for all k, or k inputs side by side."""

    def combine(self, out: Buffer, x: Buffer, choice: Buffer) -> None:
        """The weighted sum of the k results that stand side by side in `x`."""

    def convolve(self, out: Buffer, x: Buffer, taps: Constant, history: Buffer, activation: Activation) -> None:
        """Causal, per channel. `taps[n, channels]` ends with the present token's; `history` keeps n - 1 inputs."""

    def delta_rule(
        self,
        out: Buffer,
        qkv: tuple[Buffer, Buffer, Buffer],
        decay: Buffer,
        beta_logits: Buffer,
        *,
        rate: Constant,
        decay_bias: Constant,
        state: Buffer,
        key_heads: int,
    ) -> None:
        """Gated DeltaNet, with q and k normalised here. `state` is `[value heads * key size, value size]`.

        Per value head, the decay is exp(rate * softplus(decay + decay_bias)), and beta is sigmoid(beta_logits).
        """
