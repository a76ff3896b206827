"""The chunks of a streamed chat completion, read from server-sent events."""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct

from chatui.engines.remote import faults
from chatui.engines.remote.endpoints import Endpoint

_UNREAD_FIELDS = ("", "event", "id", "retry")  # A line that starts with a colon is a comment.


class Chance(Struct):
    token: str
    logprob: float | None = None
    id: int | None = None
    top_logprobs: list["Chance"] | None = None


class Chances(Struct):
    content: list[Chance] | None = None


class Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Choice(Struct):
    delta: Delta | None = None
    message: Delta | None = None
    """In place of `delta`, from a server that does not stream."""
    logprobs: Chances | None = None
    finish_reason: str | None = None


class Counts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Chunk(Struct):
    choices: list[Choice] | None = None
    usage: Counts | None = None
    error: object = None
    kind: str | None = msgspec.field(default=None, name="object")


def read_chunks(lines: Iterable[str | None], endpoint: Endpoint) -> Iterator[Chunk | None]:
    """`None` passes through. Raises unless the server says that the reply is over."""
    data = other = ""
    finished = False
    for line in lines:
        if line is None:
            yield None
            continue
        field, _, value = line.lstrip("\ufeff").strip().partition(":")
        if other or field not in ("data", "error", *_UNREAD_FIELDS):
            if not line.endswith("\n") and "data".startswith(field) and not other:
                break  # The connection dropped inside this line.
            if data or not (other or field.startswith("{")):
                raise faults.malformed(endpoint, line)
            other += line
        elif field == "error":
            raise faults.reported(endpoint, value)
        elif value.strip() == "[DONE]" and field == "data":
            if data.strip():
                yield _decoded(data, endpoint)
            return
        elif field == "data":
            data += f"{value}\n"
        elif not line.strip() and data.strip():
            chunk, data = _decoded(data, endpoint), ""
            finished |= any(choice.finish_reason for choice in chunk.choices or ())
            yield chunk
        else:
            yield None
    if other:
        whole = _decoded(other, endpoint)
        if not whole.choices:
            raise faults.malformed(endpoint, other)
        yield whole
    elif not finished:
        raise faults.dropped(endpoint)


def _decoded(data: str, endpoint: Endpoint) -> Chunk:
    try:
        chunk = msgspec.json.decode(data, type=Chunk)
    except (msgspec.DecodeError, RecursionError):
        raise faults.malformed(endpoint, data) from None
    if chunk.error or chunk.kind == "error":
        raise faults.reported(endpoint, data)
    return chunk
