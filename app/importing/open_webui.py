"""Open WebUI's export. A reply's reasoning and calls are in its `output`, or in `<details>` blocks of its text."""

import html
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct

from chatui.app.importing.builder import (
    ChatBuilder,
    Moment,
    Part,
    Reasoning,
    Result,
    Text,
    call,
    parents_first,
    picture,
    text_of,
)
from chatui.app.store.chat import Chat
from chatui.app.store.records import Attachment, Outcome

_DETAILS = re.compile(
    r'<details (type="(?:reasoning|tool_calls)"[^>]*)>\s*<summary>[^<]*</summary>(.*?)(?:</details>|\Z)', re.S
)
_ATTRIBUTE = re.compile(r'\b(\w{1,20})="([^"]*)"')
_OUTCOMES: dict[str | None, Outcome] = {"failed": "failed", "rejected": "refused", "incomplete": "stopped"}


class _Item(Struct):
    type: str
    id: str | None = None
    status: str | None = None
    content: Any = None
    summary: Any = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    code: str | None = None
    output: Any = None


class _Extracted(Struct):
    content: str | None = None


class _Upload(Struct):
    data: _Extracted | None = None


class _File(Struct):
    id: str | None = None
    name: str | None = None
    url: str | None = None
    content: str | None = None
    file: _Upload | None = None


class _Source(Struct):
    """What a reply was given of a file. Newer exports hold no other text of it."""

    source: _File | None = None
    document: list[Any] | None = None


class _Message(Struct, rename="camel"):
    role: Literal["system", "user", "assistant"]
    content: str | None = None
    parent_id: str | None = None
    timestamp: Moment = None
    model: str | None = None
    output: list[_Item] | None = None
    files: list[_File] | None = None
    sources: list[_Source] | None = None


class _History(Struct, rename="camel"):
    messages: dict[str, _Message]
    current_id: str | None = None


class _Parameters(Struct):
    system: str | None = None


class _Chat(Struct):
    history: _History
    title: str | None = None
    timestamp: Moment = None
    system: str | None = None
    params: _Parameters | None = None


class _Entry(Struct):
    chat: _Chat
    created_at: Moment = None
    updated_at: Moment = None
    pinned: bool | None = False


def read(entry: dict[str, Any]) -> Chat:
    saved = msgspec.convert(entry if "chat" in entry else {"chat": entry}, _Entry)
    chat, messages = saved.chat, saved.chat.history.messages
    began = saved.created_at or chat.timestamp
    # Its own import gives a chat a new id, and a clone shares its messages' ids.
    builder = ChatBuilder(("open webui", next(iter(messages), ""), began), chat.title, began, saved.updated_at)
    builder.add_system((chat.params and chat.params.system) or chat.system)
    sources = [source for message in messages.values() for source in message.sources or ()]
    retrieved = {one.source.id: text_of(one.document) for one in reversed(sources) if one.source and one.source.id}
    added: dict[str | None, str | None] = {}
    for key in parents_first({key: message.parent_id for key, message in messages.items()}):
        message = messages[key]
        added[key] = parent = added.get(message.parent_id)
        if message.role == "system":
            builder.add_system(message.content)
        elif message.role == "user":
            files = [_attachment(file, retrieved.get(file.id or "")) for file in message.files or ()]
            added[key] = builder.add_prompt(key, parent, message.content or "", message.timestamp, files)
        else:
            parts = _from_output(message.output) if message.output else _from_text(message.content or "")
            added[key] = builder.add_reply(key, parent, list(parts), message.timestamp, message.model)
    return builder.finish(added.get(chat.history.current_id), pinned=bool(saved.pinned))


def _attachment(file: _File, retrieved: str | None) -> Attachment:
    if text := file.content or (file.file and file.file.data and file.file.data.content):
        return Attachment(file.name or "file", text)
    if retrieved:
        return Attachment(file.name or "file", retrieved, taken="the passages that were retrieved")
    return picture(file.url or "", file.name or "picture")


def _from_output(items: list[_Item]) -> Iterator[Part]:
    for item in items:
        if item.type == "reasoning":
            yield Reasoning(text_of(item.content or item.summary))
        elif item.type == "function_call":
            yield call(item.call_id, item.name or "tool", item.arguments)
        elif item.type == "function_call_output":
            yield Result(text_of(item.output), item.call_id, _OUTCOMES.get(item.status, "done"))
        elif item.type == "open_webui:code_interpreter":
            yield call(item.id, "code_interpreter", {"code": item.code or ""})
            if item.output is not None:
                printed = item.output.values() if isinstance(item.output, dict) else [item.output]
                yield Result(text_of([text for text in printed if text]), item.id)
        elif item.type == "message":
            yield Text(text_of(item.content))


def _from_text(text: str) -> Iterator[Part]:
    start = 0
    for block in _DETAILS.finditer(text):
        yield Text(text[start : block.start()].strip("\n"))
        start = block.end()
        attributes = {name: html.unescape(value) for name, value in _ATTRIBUTE.findall(block[1])}
        body = html.unescape(block[2].strip())
        if attributes["type"] == "reasoning":
            yield Reasoning(re.sub("^> ?", "", body, flags=re.MULTILINE))
            continue
        yield call(attributes.get("id"), attributes.get("name", "tool"), attributes.get("arguments"))
        if attributes.get("done") == "true":
            result = attributes.get("result", body)
            with suppress(msgspec.DecodeError):
                result = msgspec.json.decode(result, type=str)
            yield Result(result, attributes.get("id"))
    yield Text(text[start:].strip("\n") if start else text)
