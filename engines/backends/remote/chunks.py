"""The chunks of a chat completion. Servers differ, so a part that is not needed is dropped if it cannot be read."""

import json
import math
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import httpx2

from chatui.engines.backends.remote import errors
from chatui.engines.backends.remote.endpoints import Endpoint
from chatui.engines.backends.remote.http import MAX_BODY_CHARACTERS, read_up_to
from chatui.engines.backends.remote.json_fields import count, field
from chatui.engines.core.progress import Progress

MIN_LOGPROB = -9999.0  # OpenAI's own stand-in for minus infinity.
_DECODER = json.JSONDecoder(strict=False)
_ERROR_FIELD = re.compile(r"^error:(.*)", re.MULTILINE)  # Older llama-servers report an error this way.
_KEPT_CHARACTERS = 4000


@dataclass(frozen=True)
class TokenLogprob:
    token: str
    logprob: float | None = None
    id: int | None = None
    top: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True)
class CallPiece:
    """`index` tells the calls apart, where the server gives one."""

    index: int | None
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Chunk:
    """Its texts may hold half of a surrogate pair, which the next chunk completes."""

    text: str = ""
    reasoning: str = ""
    logprobs: tuple[TokenLogprob, ...] = ()
    finish_reason: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    progress: Progress | None = None
    calls: tuple[CallPiece, ...] = ()


async def read_chunks(pieces: AsyncIterator[str], endpoint: Endpoint) -> AsyncIterator[Chunk]:
    """The chunks that are not empty. Raises if the stream ends before the reply does."""
    start = ""
    while not start and (piece := await anext(pieces, None)) is not None:
        start = piece.lstrip("\ufeff \t\r\n")
    if start.startswith("{"):  # The server does not stream.
        whole = start + await read_up_to(pieces, MAX_BODY_CHARACTERS)
        chunks = list(_decoded(whole, endpoint))
        if not any(chunk.finish_reason or chunk.text or chunk.reasoning or chunk.calls for chunk in chunks):
            raise errors.malformed(endpoint, whole)
        for chunk in chunks:
            yield chunk
        return
    if start.startswith("<"):
        raise errors.malformed(endpoint, start)
    async for chunk in _EventStream(start, pieces, endpoint).chunks():
        yield chunk


class _EventStream:
    def __init__(self, start: str, pieces: AsyncIterator[str], endpoint: Endpoint) -> None:
        self._start = self._latest = start
        self._pieces, self._endpoint = pieces, endpoint
        self._has_ended = False

    async def chunks(self) -> AsyncIterator[Chunk]:
        is_finished = has_chunks = False
        # httpx insists on this content type, which not every server sends.
        headers, request = {"Content-Type": "text/event-stream"}, httpx2.Request("POST", self._endpoint.url)
        response = httpx2.Response(200, headers=headers, content=self._body(), request=request)
        async for event in httpx2.EventSource(response, MAX_BODY_CHARACTERS):
            data = event.data.strip()
            if event.event == "error":
                raise errors.reported(self._endpoint, data)
            for chunk in self._chunks_in(data.removesuffix("[DONE]"), event.event):
                has_chunks, is_finished = True, is_finished or bool(chunk.finish_reason)
                if chunk != Chunk():
                    yield chunk
            if data.endswith("[DONE]"):
                is_finished = True
                break
        if error := _ERROR_FIELD.search(self._latest):
            raise errors.reported(self._endpoint, error[1])
        if not is_finished:
            looks_like_events = self._start.startswith((":", "da", "event"))
            if self._start and not (has_chunks or looks_like_events):
                raise errors.malformed(self._endpoint, self._start)
            raise errors.dropped(self._endpoint)

    def _chunks_in(self, data: str, kind: str) -> Iterator[Chunk]:
        if data.startswith("{") and (kind == "message" or '"choices"' in data):  # Anything else is a ping.
            try:
                yield from _decoded(data, self._endpoint)
            except errors.Malformed:
                if not self._has_ended:  # Otherwise the connection dropped inside this event.
                    raise

    async def _body(self) -> AsyncIterator[bytes]:
        yield self._start.encode()
        async for piece in self._pieces:
            self._latest = self._latest[-_KEPT_CHARACTERS:] + piece
            yield piece.encode()
        self._has_ended = True
        yield b"\n\n"  # Not every server closes its last event.


def _decoded(data: str, endpoint: Endpoint) -> Iterator[Chunk]:
    """A server that leaves no blank line between its chunks sends several as one event."""
    while data := data.strip():
        try:
            entries, end = _DECODER.raw_decode(data)
        except (ValueError, RecursionError):
            raise errors.malformed(endpoint, data) from None
        if not isinstance(entries, dict) or not isinstance(entries.get("choices") or [], list):
            raise errors.malformed(endpoint, data)
        if entries.get("error") or entries.get("object") == "error":
            raise errors.reported(endpoint, data[:end])
        yield _chunk(entries)
        data = data[end:]


def _chunk(entries: dict[str, Any]) -> Chunk:
    choice = next(iter(field(entries, "choices", list)), None)
    delta = field(choice, "delta", dict) or field(choice, "message", dict)
    parts = field(delta, "content", list)
    reasoning_parts = [part for part in parts if field(part, "type", str) in ("thinking", "reasoning")]
    answer = [part for part in parts if part not in reasoning_parts] if parts else delta.get("content")
    reasoning = (delta.get("reasoning_content"), delta.get("reasoning"), delta.get("thinking"), reasoning_parts)
    usage, progress = entries.get("usage"), entries.get("prompt_progress")
    total = count(progress, "total")
    return Chunk(
        text=_text_of(answer) or field(delta, "refusal", str) or field(choice, "text", str),
        reasoning=next(filter(None, map(_text_of, reasoning)), ""),
        logprobs=_logprobs(field(field(choice, "logprobs", dict), "content", list)),
        finish_reason=field(choice, "finish_reason", str),
        prompt_tokens=count(usage, "prompt_tokens") or total,
        completion_tokens=count(usage, "completion_tokens"),
        progress=Progress("Reading the prompt", count(progress, "processed"), total, "tokens") if total else None,
        calls=tuple(map(_call_piece, field(delta, "tool_calls", list))),
    )


def _call_piece(entry: object) -> CallPiece:
    function = field(entry, "function", dict)
    as_object = field(function, "arguments", dict)
    arguments = json.dumps(as_object) if as_object else field(function, "arguments", str)
    index = count(entry, "index") if isinstance(entry, dict) and "index" in entry else None
    return CallPiece(index, field(entry, "id", str), field(function, "name", str), arguments)


def _text_of(value: object) -> str:
    """`value` is a string, a content part, or a list of parts."""
    if isinstance(value, list):
        return "".join(map(_text_of, value))
    if isinstance(value, dict):
        return _text_of(value.get("text") or value.get("thinking") or value.get("refusal"))
    return value if isinstance(value, str) else ""


def _logprobs(entries: list[object]) -> tuple[TokenLogprob, ...]:
    found = []
    for entry in entries:
        if isinstance(entry, dict) and isinstance(token := entry.get("token"), str):
            logprob = entry.get("logprob")
            if not isinstance(logprob, int | float) or (isinstance(logprob, float) and math.isnan(logprob)):
                logprob = None
            found.append(
                TokenLogprob(
                    token.encode("utf-16", "surrogatepass").decode("utf-16", "replace"),
                    None if logprob is None else min(max(logprob, MIN_LOGPROB), 0),
                    count(entry, "id") if isinstance(entry.get("id"), int) else None,
                    _logprobs(field(entry, "top_logprobs", list)),
                )
            )
    return tuple(found)
