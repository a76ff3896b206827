"""The `Model` protocol: what the app, `chatui run` and the Python API may ask of any model, local or remote."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Flag, auto
from typing import TYPE_CHECKING, Protocol, Self, runtime_checkable

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import Event, Reply
from chatui.engines.core.messages import Control, Prompt, Request, Submission
from chatui.engines.core.options import Sampling
from chatui.engines.core.pictures import Picture
from chatui.engines.core.validation import expect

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
    REASONING_EFFORT = auto()
    """`Request.reasoning_effort` has an effect."""
    BATCH = auto()
    """It generates several replies at once. Without this, requests queue."""
    PICTURES = auto()
    """It takes `Message.pictures`. A server is assumed to."""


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
    """Any thread may call it. Each of the `generate` methods ends the replies of the call before it."""

    name: str
    defaults: Sampling
    engine_reason: str
    """Why it runs on the engine that `info` names."""
    longest_context: int = 0
    """The most that a load could give it, if that is known."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def abilities(self) -> Ability: ...

    @property
    def tokenizer(self) -> Vocabulary: ...

    def may_reclassify(self, request: Request) -> bool:
        """Whether text that streams as the answer is likely enough to turn out to be reasoning."""

    def picture_tokens(self, picture: Picture, detail: str) -> int:
        """What it takes of the context; 0 if only a server knows."""
        return 0

    def prompt(self, request: Request) -> Prompt:
        """Exactly what `generate` would give the model."""

    def generate(self, request: Request, control: Control | None = None) -> Iterator[Event]:
        """Stream a reply, whose last event is a `Reply`."""

    def generate_many(
        self, requests: Iterable[Request | tuple[Request, Control]]
    ) -> Iterator[tuple[int, Event | ChatuiError]]:
        """Stream several replies at once. Each event comes with its request's index.

        A request's last event is a `Reply`, or the error that ended it alone. `requests` is read as room comes free.
        """
        expect("requests", requests, Iterable, "a list of requests")
        waiting = enumerate(requests)
        indices: dict[Submission, int] = {}

        def take() -> Submission | None:
            for index, item in waiting:
                if isinstance(item, tuple) and len(item) == 2:
                    submission = Submission(*item)
                else:
                    submission = Submission(item, Control(self.defaults))
                indices[submission] = index
                return submission
            return None

        return _numbered(self.generate_from(take), indices)

    def generate_from(self, take: Callable[[], Submission | None]) -> Iterator[tuple[Submission, Event | Exception]]:
        """`generate_many` for requests that arrive meanwhile. It ends when none runs and `take` gives None.

        `take` is called whenever there is room for one more, and must not wait: no reply goes on until it returns.
        """

    def save_state(self, owner: str = "") -> None:
        """Keep the KV cache on disk, where the engine allows, so that a long chat resumes at once after a restart.

        `owner` is the id of a saved chat, with which the state is then deleted. The latest reply that was submitted
        for it is saved, or else the latest that has no owner.
        """

    def recall_state(self, request: Request) -> None:
        """Read now the saved KV cache that a reply to this conversation will need. `generate` would do it itself."""

    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _numbered(
    events: Iterator[tuple[Submission, Event | Exception]], indices: dict[Submission, int]
) -> Iterator[tuple[int, Event | ChatuiError]]:
    for submission, event in events:
        if isinstance(event, Exception) and not isinstance(event, ChatuiError):
            raise event
        is_last = isinstance(event, Reply | ChatuiError)
        yield (indices.pop(submission) if is_last else indices[submission]), event
