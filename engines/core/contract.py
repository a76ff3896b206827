"""The protocols that local engines implement, so that prompts, sampling and streaming are written once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, runtime_checkable

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from chatui.engines.core.pictures import PictureSpan

Wanted = Literal["none", "last", "all"]


@dataclass(frozen=True)
class ModelSource:
    """A model that is on disk: the name that the user knows it by, and its folder or file."""

    name: str
    path: Path
    adapter: Path | None = None
    """The folder of a LoRA adapter to merge into it."""


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    engine: str
    device: str
    kernels: str
    quant: str
    bf16: bool
    weight_bytes: int
    context: int
    vocab_size: int
    threads: int
    kv_cache: str = "float"
    parallel: int = 1
    """How many replies it generates at once."""


class EngineBase(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    @property
    def chunk_tokens(self) -> int:
        """The most tokens in a step: enough for speed, few enough to cancel promptly."""

    @property
    def draft_tokens(self) -> int:
        """How many drafted tokens are cheap to check in one step; 0 where rewinding is not exact."""

    def close(self) -> None: ...


class Engine(EngineBase, Protocol):
    """Runs one sequence."""

    def feed(self, ids: Sequence[int], wanted: Wanted) -> NDArray[np.float32]:
        """Append tokens and return logits `[0, 1 or len(ids), vocabulary]`, valid until the next call."""

    def rewind(self, length: int) -> int:
        """Forget the tokens after `length`, and return the length really reached, which may be less."""


@dataclass(eq=False)
class CachedSequence:
    """The tokens whose keys, values and recurrent states an engine holds. Only the engine changes `ids`."""

    ids: list[int] = field(default_factory=list)
    long_rope: bool = False
    """Whether they were computed with LongRoPE's long frequencies."""
    prompt_length: int = 0
    """Where the prompt ends. The engine keeps snapshots near there, since a chat often goes back to it."""
    pictures: Sequence[PictureSpan] = ()
    """Those of its prompt. Their tokens have negative ids."""


class Feed(NamedTuple):
    """Tokens to append to a sequence, and for how many of the last ones to compute logits."""

    sequence: CachedSequence
    ids: Sequence[int]
    outputs: int


@runtime_checkable
class BatchEngine(EngineBase, Protocol):
    """Runs up to `info.parallel` sequences in one step, and holds any number of them.

    A step has at most one output more than `draft_tokens`, or one for each sequence.
    """

    @property
    def long_rope_after(self) -> int:
        """A sequence that is longer than this needs `long_rope`, from its first token on."""

    @property
    def prompt_tail(self) -> int:
        """A chunk should end this many tokens before a prompt does, for a snapshot."""

    @property
    def prefix_budget(self) -> int:
        """The bytes that finished sequences may keep, beside the latest."""

    def new_sequence(self, long_rope: bool = False) -> CachedSequence: ...

    def reusable(self, sequence: CachedSequence, length: int) -> int:
        """How many of its first `length` tokens a fork would hold. Sliding windows and recurrent states forget."""

    def fork(self, sequence: CachedSequence, length: int) -> CachedSequence:
        """A sequence that shares the reusable start of this one."""

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        """Forget all but the reusable start."""

    def free(self, sequence: CachedSequence) -> None: ...

    def drop_snapshot(self, sequence: CachedSequence) -> bool:
        """Free its oldest snapshot. False if it has none."""

    def held_bytes(self, sequences: Iterable[CachedSequence]) -> int:
        """What they share counts once."""

    def reserve(self, sequence: CachedSequence, tokens: int, drafts: int = 0) -> bool:
        """Make room for its next feed, whose last `drafts` a `truncate` may take back. False if memory is short."""

    def step(self, feeds: Sequence[Feed]) -> list[NDArray[np.float32]]:
        """Each feed's logits `[outputs, vocabulary]`, valid until the next step. After an error, free the sequences."""


@runtime_checkable
class MultiTokenPredictor(BatchEngine, Protocol):
    """An engine whose model may have an MTP head, which guesses the tokens after the next."""

    @property
    def has_mtp(self) -> bool: ...

    def predict(self, sequence: CachedSequence, token: int, ahead: int) -> NDArray[np.float32] | None:
        """The logits after `token`, which stands `ahead` places past the sequence's end. None if memory is short.

        Calls count up from 0, with nothing else in between. The sequence stays as it is.
        """


@runtime_checkable
class Resumable(BatchEngine, Protocol):
    """An engine whose sequences can be kept on disk."""

    @property
    def state_key(self) -> str:
        """Equal for two engines only if they compute the same state from the same tokens."""

    def save_state(self, sequence: CachedSequence) -> Iterator[tuple[str, NDArray[np.uint8]]]:
        """Named arrays, one at a time, so that a long chat is never in memory twice."""

    def load_state(self, state: Mapping[str, NDArray[np.uint8]], ids: list[int]) -> CachedSequence | None:
        """The sequence that was saved with these ids. None if memory is short."""
