"""The JSON transcript: the whole tree, which imports again without loss, or a plain list of messages."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from chatui.app.store.chat import Chat
from chatui.app.store.records import Call, ChatMessage, SampledToken
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.tools import ToolCall, as_tool_call

VERSION = 2
_READABLE_VERSIONS = (1, 2)
_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "model": "assistant"}
_MAX_NUMBER = 1e11
_Timestamp = Annotated[float, Meta(ge=0, le=_MAX_NUMBER)]
_ESCAPE = re.compile(r"\\ud[89ab]..\\ud[c-f]..|(?P<half>\\ud[89a-f]..)|\\.", re.IGNORECASE)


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


class _Part(Struct):
    text: str


class _PlainMessage(Struct):
    role: str
    content: str | list[_Part] | None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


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


def read(text: str) -> Chat:
    """Raises ChatuiError with a cause that the caller adds the file's name to."""
    try:
        document = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ChatuiError(_json_error(text, error)) from error
    try:
        if isinstance(document, dict) and document.get("format") == "chatui":
            return _from_tree(document)
        return _from_list(document)
    except msgspec.ValidationError as error:
        raise ChatuiError(f"it is not a chat: {error}") from error


def _json_error(text: str, error: Exception) -> str:
    """msgspec names no line, and takes half of a surrogate pair for a file that is cut short."""
    try:
        json.loads(text)
    except json.JSONDecodeError as fault:
        return f"it is not valid JSON: {fault.msg} in line {fault.lineno}, column {fault.colno}"
    except (ValueError, RecursionError):
        return f"it is not valid JSON: {error}"
    if half := next((escape for escape in _ESCAPE.finditer(text) if escape["half"]), None):
        line = text.count("\n", 0, half.start()) + 1
        return f"{half[0]} in line {line} is a lone surrogate: half of a character, such as a cut emoji. Remove it"
    return f"it is not valid JSON: {error}"


def _check_numbers(message: ChatMessage) -> None:
    """Refuse counts and times that would break the app's arithmetic."""
    numbers = [message.created]
    if generation := message.generation:
        numbers += [value for value in msgspec.structs.astuple(generation) if isinstance(value, int | float)]
        numbers += [place for change in generation.changes for place in (change.position, change.offset)]
    if not all(0 <= number <= _MAX_NUMBER for number in numbers):
        raise ChatuiError(f"message {message.id!r} has a count or a time that is negative or far too large")


def _from_tree(document: dict[str, Any]) -> Chat:
    if document.get("version") not in _READABLE_VERSIONS:
        raise ChatuiError(f"its format is version {document.get('version')!r}, and this chatui reads up to {VERSION}")
    saved = msgspec.convert(document, _Transcript)
    chat = Chat(title=saved.title, system=saved.system, created=saved.created, updated=saved.updated)
    if saved.id.isascii() and saved.id.isalnum():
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


def _from_list(document: object) -> Chat:
    items = _lowercase_keys(document).get("messages") if isinstance(document, dict) else document
    if not isinstance(items, list):
        raise ChatuiError('it holds neither a chatui export nor a list of {"role": …, "content": …} messages')
    items = [_lowercase_keys(item) if isinstance(item, dict) else item for item in items]
    chat = Chat()
    for number, item in enumerate(msgspec.convert(items, list[_PlainMessage]), 1):
        role = item.role.strip().lower()
        text = "\n".join(part.text for part in item.content) if isinstance(item.content, list) else item.content or ""
        if role in ("system", "developer"):
            chat.system = f"{chat.system}\n\n{text}" if chat.system else text
        elif role == "tool":
            _add_result(chat, item.tool_call_id, text, number)
        elif role not in _ROLES:
            raise ChatuiError(f"message {number} has the role {item.role!r}, not system, user, assistant or tool")
        else:
            chat.add(
                ChatMessage(
                    parent=chat.current,
                    role="user" if _ROLES[role] == "user" else "assistant",
                    content=text,
                    reasoning=item.reasoning_content or item.reasoning or "",
                    tool_calls=[Call.of(_call(one, number)) for one in item.tool_calls or ()] or msgspec.UNSET,
                )
            )
    if not chat.messages:
        raise ChatuiError("it holds no messages")
    return chat


def _call(entry: dict[str, Any], number: int) -> ToolCall:
    try:
        return as_tool_call(entry)
    except ChatuiError as error:
        raise ChatuiError(f"in message {number}: {str(error).rstrip('.')}") from error


def _add_result(chat: Chat, call_id: str | None, text: str, number: int) -> None:
    calls = chat.messages[chat.current].calls if chat.current else []
    call = next((one for one in calls if one.outcome == "not run" and call_id in (None, one.id)), None)
    if call is None:
        raise ChatuiError(f"message {number} has the role 'tool', but answers no call of the reply before it")
    call.outcome, call.result = "done", text


def _lowercase_keys(mapping: dict[str, object]) -> dict[str, object]:
    return {key.strip().lower(): value for key, value in mapping.items()}
