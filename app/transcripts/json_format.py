"""The JSON transcript: the whole tree, which imports again without loss."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from chatui.app.store.chat import LATEST, Chat
from chatui.app.store.records import ChatMessage, SampledToken
from chatui.engines.core.errors import ChatuiError

VERSION = 2
_READABLE_VERSIONS = (1, 2)
_MAX_NUMBER = 1e11
_Timestamp = Annotated[float, Meta(ge=0, le=_MAX_NUMBER)]


class _Turn(Struct, omit_defaults=True):
    role: str
    content: str
    tool_calls: list[dict[str, Any]] = []
    tool_call_id: str = ""


class _Transcript(Struct, kw_only=True):
    format: str = "chatui"
    version: int = VERSION
    id: str
    title: str
    system: str
    created: _Timestamp
    updated: _Timestamp
    messages: list[_Turn]
    current: str | None
    tree: list[ChatMessage]
    tokens: dict[str, list[SampledToken]] = {}


def write(chat: Chat, tokens: Mapping[str, list[SampledToken]]) -> str:
    system = [_Turn("system", chat.system)] if chat.system else []
    transcript = _Transcript(
        id=chat.id,
        title=chat.title,
        system=chat.system,
        created=chat.created,
        updated=chat.updated,
        messages=system + [turn for message in chat.branch() for turn in _turns(message)],
        current=chat.current,
        tree=list(chat.messages.values()),
    )
    fields = msgspec.structs.asdict(transcript)
    del fields["tokens"]
    head = msgspec.json.format(msgspec.json.encode(fields)).decode().removesuffix("\n}")
    # Indented like the rest, each token would take forty lines.
    return f'{head},\n  "tokens": {msgspec.json.encode(tokens).decode()}\n}}\n'


def _turns(message: ChatMessage) -> list[_Turn]:
    """In OpenAI's form."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_text}}
        for call in message.calls
    ]
    results = (_Turn("tool", call.for_model, tool_call_id=call.id) for call in message.calls)
    return [_Turn(message.role, message.prompt_text, calls), *results]


def _check_numbers(message: ChatMessage) -> None:
    """Refuse counts and times that would break the app's arithmetic."""
    numbers = [message.created]
    if generation := message.generation:
        numbers += [value for value in msgspec.structs.astuple(generation) if isinstance(value, int | float)]
        numbers += [place for change in generation.changes for place in (change.position, change.offset)]
    if not all(0 <= number <= _MAX_NUMBER for number in numbers):
        raise ChatuiError(f"message {message.id!r} has a count or a time that is negative or far too large")


def read(document: dict[str, Any]) -> Chat:
    """Raises ChatuiError with a cause that the caller adds the file's name to."""
    if document.get("version") not in _READABLE_VERSIONS:
        raise ChatuiError(f"its format is version {document.get('version')!r}, and this chatui reads up to {VERSION}")
    saved = msgspec.convert(document, _Transcript)
    chat = Chat(title=saved.title, system=saved.system, created=saved.created, updated=saved.updated)
    if saved.id.isascii() and saved.id.isalnum() and saved.id != LATEST:
        chat.id = saved.id
    for message in saved.tree:
        if message.id in chat.messages or (message.parent is not None and message.parent not in chat.messages):
            raise ChatuiError(f"message {message.id!r} is there twice, or comes before its parent")
        _check_numbers(message)
        chat.extend([message])
    if saved.current is not None and saved.current not in chat.messages:
        raise ChatuiError(f"its current message {saved.current!r} is not in the tree")
    chat.current = saved.current
    chat.tokens.update(saved.tokens)
    return chat
