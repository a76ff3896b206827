"""The `Model` protocol: what the app, `chatui run` and the Python API may ask of any model, local or remote."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import Flag, auto
from typing import TYPE_CHECKING, Protocol, Self, runtime_checkable

from chatui.engines.core.events import Event
from chatui.engines.core.messages import Control, Prompt, Request
from chatui.engines.core.options import Sampling

if TYPE_CHECKING:  # The first frame does not need it.
    from chatui.engines.core.contract import EngineInfo


class Ability(Flag):
    """What not every model can do. Callers test for one of these, never for an engine's name."""

    LOCAL = auto()
    """It runs on this machine: no text leaves it, the loading options apply, and `info` tells kernels and precision."""
    LIVE_SAMPLING = auto()
    """A change of `control.sampling` applies from the next token, not from the next reply."""
    CONTINUE = auto()
    """It goes on from `Request.resume_ids`."""
    THINKING_SWITCH = auto()
    """`Request.thinking` has an effect."""


class Vocabulary(Protocol):
    """The part of a tokenizer that every model offers."""

    @property
    def control_ids(self) -> frozenset[int]:
        """The tokens that mark up a prompt, such as the end of a turn."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def piece(self, token: int) -> str:
        """One token's text."""


@runtime_checkable
class Model(Protocol):
    """Generates one reply at a time. Any thread may call it."""

    name: str
    defaults: Sampling
    engine_reason: str
    """Why it runs on the engine that `info` names."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def abilities(self) -> Ability: ...

    @property
    def tokenizer(self) -> Vocabulary: ...

    def may_reclassify(self, request: Request) -> bool:
        """Whether text that streams as the answer is likely enough to turn out to be reasoning."""

    def prompt(self, request: Request) -> Prompt:
        """Exactly what `generate` would give the model."""

    def generate(self, request: Request, control: Control | None = None) -> Iterator[Event]:
        """Stream a reply, whose last event is a `Reply`. An earlier reply that is still unfinished ends here."""

    def save_state(self, owner: str = "") -> None:
        """Keep the KV cache on disk, where the engine allows, so that a long chat resumes at once after a restart.

        `owner` is the id of a saved chat, with which the state is then deleted.
        """

    def recall_state(self, request: Request) -> None:
        """Read now the saved KV cache that a reply to this conversation will need. `generate` would do it itself."""

    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
