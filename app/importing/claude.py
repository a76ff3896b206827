"""Claude's `conversations.json`. Older exports name no parents, and have only the branch that was in view."""

from collections.abc import Iterator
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
    left_behind,
    parents_first,
    text_of,
)
from chatui.app.store.chat import Chat
from chatui.app.store.records import Attachment, Outcome


class _Block(Struct):
    type: str = "text"
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = False


class _File(Struct):
    file_name: str | None = None
    extracted_content: str | None = None


class _Message(Struct):
    uuid: str
    sender: Literal["human", "assistant"]
    text: str | None = None
    content: list[_Block] | None = None
    created_at: Moment = None
    parent_message_uuid: str | None = None
    attachments: list[_File] | None = None
    files: list[_File] | None = None


class _Conversation(Struct):
    uuid: str
    chat_messages: list[_Message]
    name: str | None = None
    model: str | None = None
    created_at: Moment = None
    updated_at: Moment = None
    current_leaf_message_uuid: str | None = None


def read(entry: dict[str, Any]) -> Chat:
    saved = msgspec.convert(entry, _Conversation)
    builder = ChatBuilder(("claude", saved.uuid), saved.name, saved.created_at, saved.updated_at)
    messages = {message.uuid: message for message in saved.chat_messages}
    parents = {
        key: messages[key].parent_message_uuid or before
        for key, before in zip(messages, [None, *messages], strict=False)
    }
    added: dict[str | None, str | None] = {}
    for key in parents_first(parents):
        message, parent = messages[key], added.get(parents[key])
        parts = list(_parts(message))
        if message.sender == "human":
            text = "\n\n".join(part.text for part in parts if isinstance(part, Text))
            added[key] = builder.add_prompt(key, parent, text, message.created_at, _files(message))
        else:
            added[key] = builder.add_reply(key, parent, parts, message.created_at, saved.model or "Claude")
    return builder.finish(added.get(saved.current_leaf_message_uuid or next(reversed(messages), None)))


def _parts(message: _Message) -> Iterator[Part]:
    for block in message.content or [_Block(text=message.text)]:
        if block.type == "thinking":
            yield Reasoning(block.thinking or "")
        elif block.type == "tool_use":
            yield call(block.id, block.name or "tool", block.input)
        elif block.type == "tool_result":
            outcome: Outcome = "failed" if block.is_error else "done"
            yield Result(text_of(block.content), block.tool_use_id, outcome, block.name or "tool")
        elif block.text:
            yield Text(block.text)


def _files(message: _Message) -> list[Attachment]:
    read = [Attachment(file.file_name or "pasted", file.extracted_content or "") for file in message.attachments or ()]
    others = dict.fromkeys(file.file_name or "file" for file in message.files or ())
    return [*read, *(left_behind(name) for name in others if all(name != one.name for one in read))]
