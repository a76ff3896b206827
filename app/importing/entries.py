"""Splits a file into its chats, and tells by each one's keys which program wrote it."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from chatui.app.importing import chatgpt, claude, llm_logs, lm_studio, message_list, open_webui
from chatui.app.store.chat import Chat
from chatui.app.transcripts import json_format
from chatui.engines.core.errors import ChatuiError

Entry = Callable[[], Chat]
"""Reads one chat, or raises `ChatuiError` with a cause that the caller adds the file's name to."""
_Json = msgspec.Raw | str
_ESCAPE = re.compile(r"\\ud[89ab]..\\ud[c-f]..|(?P<half>\\ud[89a-f]..)|\\.", re.IGNORECASE)


class NotAChat(ChatuiError):
    """Exports hold other things too, such as the account and its projects."""


def entries_in(text: str) -> list[Entry]:
    """Each is decoded only when it is read, which keeps a large export small in memory."""
    items = _items(text)
    try:
        first = _decoded(items[0]) if items else {"role": ""}
    except ChatuiError:
        first = None
    if isinstance(first, dict) and "role" in message_list.plain_keys(first):
        return [partial(_checked, lambda: message_list.read([_decoded(item) for item in items]))]
    if isinstance(first, dict) and {"conversation_id", "response"} <= first.keys():
        return _llm_entries(items)
    match first:
        case {"conversations": [{"mapping": _}, *_] as chats} if len(items) == 1:  # Some of ChatGPT's exports.
            items = [json.dumps(chat) for chat in chats]
    return [partial(_checked, partial(_read, item)) for item in items]


def _items(text: str) -> list[_Json]:
    """Those of an array, the lines of JSON Lines, or else the one value."""
    with suppress(msgspec.DecodeError, RecursionError):
        return list(msgspec.json.decode(text, type=list[msgspec.Raw]))
    try:
        document = json.loads(text)  # It takes lone surrogates, so that one costs only its own chat.
    except (ValueError, RecursionError) as error:
        lines = [line for line in text.split("\n") if line.strip()]
        if len(lines) > 1 and any(map(_is_a_json_line, lines[:2])) and lines[0].strip() not in ("[", "{"):
            return list(lines)
        raise ChatuiError(_json_error(text, error)) from error
    if not (isinstance(document, list) and document and isinstance(document[0], dict) and "role" not in document[0]):
        _decoded(text)
        return [text]
    return [json.dumps(item) for item in document]


def _is_a_json_line(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), dict | list)
    return False


def _decoded(item: _Json) -> Any:
    try:
        return msgspec.json.decode(item)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ChatuiError(_json_error(item if isinstance(item, str) else bytes(item).decode(), error)) from error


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


def _checked(read: Entry) -> Chat:
    try:
        return read()
    except (msgspec.DecodeError, RecursionError, OverflowError) as error:
        raise ChatuiError(f"it is not a chat: {error}") from error


def _llm_entries(items: list[_Json]) -> list[Entry]:
    conversations: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    others = []
    for item in items:
        try:
            row = _decoded(item)
            conversations[row["conversation_id"]].append(row)
        except (ChatuiError, KeyError, TypeError):
            others.append(partial(_checked, partial(_read, item)))
    return [*(partial(_checked, partial(llm_logs.read, rows)) for rows in conversations.values()), *others]


def _read(item: _Json) -> Chat:
    entry = _decoded(item)
    match entry:
        case {"format": "chatui"}:
            return json_format.read(entry)
        case {"mapping": _}:
            return chatgpt.read(entry)
        case {"chat_messages": _}:
            return claude.read(entry)
        case {"chat": {"history": _}} | {"history": {"messages": _}}:
            return open_webui.read(entry)
        case {"messages": [{"versions": _}, *_]}:
            return lm_studio.read(entry)
        case [{}, *_]:
            return message_list.read(entry)
        case {}:
            around = message_list.plain_keys(entry)
            for key in ("messages", "conversations", "conversation", "items"):
                if isinstance(around.get(key), list):
                    return message_list.read(around[key], around)
    raise NotAChat('it holds neither an export that chatui knows nor a list of {"role": …, "content": …} messages')
