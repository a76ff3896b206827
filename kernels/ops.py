"""The operations that a forward pass is written against, and that each device carries out in its own way.

A buffer has a row for each token of a step, and `buffer[:, a:b]` is a view of some of its columns. An operation acts
on the rows of the step that is running. Only then does it learn how many there are, and of which sequences. That is
what lets a device record a step once and replay it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from chatui.kernels.cache_spec import CacheSpec
from chatui.kernels.layouts import Floats, Matrix

# Each device has its own types for these; a forward pass only hands them back.
Buffer = Any
Constant = Any
DeviceMatrix = Any

Activation = Literal["silu", "gelu", "relu2", "sigmoid", "identity"]
# The layers in which a chunk's rows also see its later ones, as the tokens of a picture do in Gemma.
Bidirectional = Literal["none", "sliding", "all"]

MAX_DECODE_TOKENS = 12  # A token and its drafts.
MAX_HEAD_SIZE = 576  # The widest attention head that every device's kernels take: a latent of 512 and its RoPE part.


class KernelFailure(Exception):
    """A kernel did not compile or start."""


class Pool(Protocol):
    """Equal blocks of device memory, numbered from 0. It starts with none, and its methods are called between steps."""

    def grow(self, blocks: int) -> None:
        """Hold at least this many, and keep the contents. If memory runs out, it raises and stays as it was."""

    def shrink(self, blocks: int) -> None:
        """Give the memory of the blocks from this number on back to the system. They are not used until a `grow`."""

    def clear(self, block: int) -> None:
        """Fill it with zeros. A new block's contents are undefined."""

    def copy(self, source: int, target: int) -> None: ...

    def save(self, block: int) -> NDArray[np.uint8]:
        """A flat copy on the host, in a form that only the same kind of pool can load."""

    def load(self, block: int, saved: NDArray[np.uint8]) -> None:
        """Raises `ValueError` if `saved` has another size."""


# A block is a page: one layer's keys and values for `PAGE_TOKENS` positions. Those past a sequence's end hold anything.
KvCache = Pool
# A block is a slot: one sequence's recurrent state in one layer, as float32 rows on every device.
RecurrentState = Pool


class Chunk(NamedTuple):
    """The rows that one sequence has in a step. A step's chunks lie one after the other in every buffer."""

    tokens: int
    position: int = 0
    """Of its first token."""
    page_tables: Mapping[int, Sequence[int]] = {}
    """By `CacheSpec.window`: the page for each `PAGE_TOKENS` positions, up to the chunk's end at least.

    Entries before `first_visible_page` may be `NO_PAGE`. Chunks may share the pages that none of them writes.
    """
    state_slot: int = 0
    outputs: int = 0
    """How many of its last rows `gather` takes."""
    draft_slots: Sequence[int] = ()
    """One for each of its last rows, which are drafts. It gets a copy of the recurrent state from before that row."""
    bidirectional: Bidirectional = "none"

    def sees_ahead(self, is_sliding: bool) -> bool:
        """In a layer of that kind. A sliding window limits only how far back a row sees."""
        return self.bidirectional == "all" or (self.bidirectional == "sliding" and is_sliding)

    def draft_slot(self, index: int) -> int | None:
        """That of its row `index`, if it has one."""
        draft = index - (self.tokens - len(self.draft_slots))
        return self.draft_slots[draft] if draft >= 0 else None


def written_slots(chunks: Sequence[Chunk]) -> list[int]:
    """Every state slot of a step. Raises `ValueError` if the kernels could not run it."""
    if any(len(chunk.draft_slots) >= min(chunk.tokens, MAX_DECODE_TOKENS) for chunk in chunks):
        raise ValueError("a chunk has too many slots for drafts")
    slots = [slot for chunk in chunks for slot in (chunk.state_slot, *chunk.draft_slots)]
    if len(set(slots)) < len(slots):
        raise ValueError("two chunks of a step cannot share a state slot")
    return slots


class Step(Protocol):
    def run(self, chunks: Sequence[Chunk]) -> None: ...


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
        """Zeros in float32: for logits, routing choices and RoPE."""

    def constant(self, values: Floats) -> Constant: ...

    def matrix(self, matrix: Matrix) -> DeviceMatrix: ...

    def kv_cache(self, spec: CacheSpec) -> KvCache: ...

    def recurrent_state(self, rows: int, width: int) -> RecurrentState: ...

    # Between steps.

    def record(self, operations: Callable[[], None]) -> Step:
        """`operations` calls those below, and may be called now or at every run."""

    def set_tokens(self, ids: Sequence[int]) -> None: ...

    def read(self, buffer: Buffer, rows: int) -> Floats:
        """The first rows, on the host; valid until the buffer is written, or one of its shape is read."""

    def write(self, buffer: Buffer, values: Floats) -> None:
        """Set the first rows."""

    # Within a step. `out` may be the same as an input, except in the products and in attention.

    def embed(self, out: Buffer, table: DeviceMatrix) -> None:
        """The rows of `table` that the tokens name."""

    def norm(self, out: Buffer, x: Buffer, weight: Constant, epsilon: float) -> None:
        """RMS norm over each run of as many columns as `weight` has: one row for all runs, or a row for each."""

    def linear(self, x: Buffer, projections: Sequence[tuple[Buffer, DeviceMatrix]]) -> None:
        """out = x · matrixᵀ for each (out, matrix)."""

    def rotate(self, x: Buffer, rope_table: Buffer, head_size: int) -> None:
        """RoPE in place. A token's row of `rope_table` is n cosines, then n sines; element i pairs with i + n."""

    def store(self, cache: KvCache, keys: Buffer, values: Buffer) -> None: ...

    def attend(
        self, out: Buffer, queries: Buffer, cache: KvCache, scale: float, softcap: float = 0.0, sinks: Constant = None
    ) -> None:
        """Attention of each chunk over its own pages, which already hold this step. Causal, unless it `sees_ahead`.

        `softcap` bounds the scaled scores. `sinks` has one more score for each query head, whose value is zero.
        """

    def activate(self, out: Buffer, x: Buffer, activation: Activation) -> None:
        """`gelu` is the tanh form."""

    def gate(self, out: Buffer, gate: Buffer, up: Buffer, activation: Activation) -> None:
        """out = activation(gate) * up. In a narrower `gate`, each column serves a run of columns, such as a head."""

    def clamped_swiglu(self, out: Buffer, gate: Buffer, up: Buffer, alpha: float, limit: float) -> None:
        """out = g * sigmoid(alpha * g) * (u + 1), where g is `gate` up to `limit`, and u is `up` within ±`limit`."""

    def copy_heads(self, out: Buffer, x: Buffer, heads: int, offset: int = 0) -> None:
        """Each head of `x` goes into that of `out` from column `offset` on, as far as both reach. They are apart."""

    def add(self, out: Buffer, x: Buffer | Constant, factor: float = 1.0) -> None:
        """out += x * factor; a constant is one row for all tokens."""

    def scale(self, out: Buffer, x: Buffer, factor: float) -> None: ...

    def softcap(self, out: Buffer, x: Buffer, cap: float) -> None:
        """out = cap * tanh(x / cap)"""

    def gather(self, out: Buffer, x: Buffer) -> None:
        """Copy each chunk's `outputs` last rows, in order, to the first rows of `out`, which is not `x`."""

    def route(self, choice: Buffer, logits: Buffer, normalize: bool, sigmoid_bias: Constant = None) -> None:
        """choice = the k best experts, best first, then their weights, which sum to 1 if `normalize`.

        The weights are the logits' softmax. With `sigmoid_bias` they are sigmoids, and it is added for the ranking.
        """

    def expert_linear(self, out: Buffer, x: Buffer, matrix: DeviceMatrix, choice: Buffer, experts: int) -> None:
        """A product with each chosen expert's rows. `x` is one input for all k, or k inputs side by side."""

    def add_expert_bias(self, out: Buffer, bias: Constant, choice: Buffer) -> None:
        """Adds to each of the k results in `out` its expert's row of `bias`."""

    def combine(self, out: Buffer, x: Buffer, choice: Buffer) -> None:
        """The weighted sum of the k results that stand side by side in `x`."""

    def convolve(
        self, out: Buffer, x: Buffer, taps: Constant, bias: Constant, history: RecurrentState, activation: Activation
    ) -> None:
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
        state: RecurrentState,
        key_heads: int,
    ) -> None:
        """Gated DeltaNet, with q and k normalised here. A slot of `state` is `[value heads * key size, value size]`.

        Per value head, the decay is exp(rate * softplus(decay + decay_bias)), and beta is sigmoid(beta_logits).
        """

    def selective_scan(
        self,
        out: Buffer,
        xbc: tuple[Buffer, Buffer, Buffer],
        time_step: Buffer,
        *,
        head_constants: tuple[Constant, Constant, Constant],
        state: RecurrentState,
        groups: int,
    ) -> None:
        """Mamba-2. The heads of a group share B and C. A slot of `state` is `[heads * state size, head size]`.

        `head_constants` are A, the bias and D. Per head, with dt = softplus(time_step + bias):
        S = exp(dt * A) * S + dt * B xᵀ, and out = Sᵀ C + D * x.
        """
