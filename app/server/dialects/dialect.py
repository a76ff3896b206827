"""What a dialect has to do, and the fields that all of them take."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from chatui.app.config import LayeredSettings
from chatui.app.server.api_request import ApiRequest
from chatui.app.server.errors import ApiError, invalid
from chatui.app.server.exchange import Choice, Exchange, Piece
from chatui.engines.core.model import Vocabulary
from chatui.engines.core.options import Sampling

Json = dict[str, Any]
T = TypeVar("T")
LEAST_LOGPROB = -9999.0  # JSON has no minus infinity.


class CommonFields(Struct, kw_only=True):
    """Where an API lacks one of these, it is an extension, under the name that vLLM or llama.cpp gives it."""

    model: str | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    ignore_eos: bool | None = None

    def sampling(self, max_tokens: int | None) -> Json:
        plain = "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"
        values = {name: getattr(self, name) for name in plain}
        values |= {"repetition_penalty": self.repetition_penalty or self.repeat_penalty, "max_tokens": max_tokens}
        # Other servers take -1 for no top-k, and for a random seed.
        values["top_k"] = None if self.top_k is None else max(self.top_k, 0)
        values["seed"] = None if self.seed in (None, -1) else (self.seed or 0) % 2**63
        given = {name: value for name, value in values.items() if value is not None}
        Sampling(**given)  # A wrong value is refused before a model is loaded for it.
        return given


def parsed(content: object, kind: type[T]) -> T:
    """Fields that it does not know are ignored."""
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise invalid(f"{error}.") from None


def event(data: Json, *, named: bool = False) -> bytes:
    """A server-sent event. JSON has no raw line ends, so no text can end it early."""
    name = f"event: {data['type']}\n".encode() if named else b""
    return name + b"data: " + msgspec.json.encode(data) + b"\n\n"


def json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Dialect(ABC):
    """One is made for each request. Making it raises `ChatuiError` if the request is not sound."""

    request: ApiRequest
    vocabulary: Vocabulary
    """Set once the model is loaded."""

    def __init__(self, content: Json, defaults: LayeredSettings, exchange: Exchange) -> None:
        self.exchange = exchange
        self.request = self.read(content, defaults)

    @abstractmethod
    def read(self, content: Json, defaults: LayeredSettings) -> ApiRequest: ...

    @abstractmethod
    def whole(self) -> Json:
        """The reply to a request that does not stream."""

    def begin(self) -> Iterable[bytes]:
        return ()

    @abstractmethod
    def stream(self, choice: Choice, piece: Piece) -> Iterable[bytes]: ...

    @abstractmethod
    def keep_alive(self) -> bytes:
        """A real event without content. Some clients do not count comments, and would give up."""

    @abstractmethod
    def end(self) -> Iterable[bytes]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> bytes:
        """The last event of a stream that has begun."""
