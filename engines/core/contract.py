"""The protocol that every local engine implements, so that prompts, sampling and streaming are written once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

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


class Engine(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    @property
    def chunk_tokens(self) -> int:
        """How many tokens to feed at once during prefill: enough for speed, few enough to cancel promptly."""

    @property
    def draft_tokens(self) -> int:
        """How many drafted tokens are cheap to check in one step; 0 where rewinding is not exact."""

    def feed(self, ids: Sequence[int], wanted: Wanted) -> NDArray[np.float32]:
        """Append tokens and return logits `[0, 1 or len(ids), vocabulary]`, valid until the next call."""

    def rewind(self, length: int) -> int:
        """Forget the tokens after `length`, and return the length really reached, which may be less."""

    def close(self) -> None: ...


@runtime_checkable
class Resumable(Protocol):
    """An engine whose state can be kept on disk."""

    @property
    def state_key(self) -> str:
        """Equal for two engines only if they compute the same state from the same tokens."""

    def save_state(self) -> dict[str, NDArray[np.uint8]]:
        """The state after all the tokens fed so far."""

    def load_state(self, state: dict[str, NDArray[np.uint8]], length: int) -> None:
        """Take over a state that was saved after `length` tokens."""
