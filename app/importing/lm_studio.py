"""LM Studio's `*.conversation.json`. Each message has versions, and the chat goes on from the selected one."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from chatui.app.importing.builder import ChatBuilder, Moment, Part, Reasoning, Result, Text, call, left_behind, text_of
from chatui.app.store.chat import Chat


class _Content(Struct, rename="camel"):
    type: str = "text"
    text: str = ""
    is_structural: bool = False
    name: str | None = None
    call_id: int | str | None = None
    parameters: Any = None
    content: Any = None
    file_identifier: str | None = None


class _Style(Struct):
    type: str = ""


class _Step(Struct):
    type: str = ""
    content: list[_Content] = []
    style: _Style | None = None


class _Sender(Struct, rename="camel"):
    sender_name: str | None = None


class _Version(Struct, rename="camel"):
    role: Literal["system", "user", "assistant", "tool"]
    content: list[_Content] = []
    steps: list[_Step] = []
    sender_info: _Sender | None = None


class _Message(Struct, rename="camel"):
    versions: list[_Version]
    currently_selected: int = 0


class _Field(Struct):
    key: str
    value: Any = None


class _Config(Struct):
    fields: list[_Field] = []


class _Conversation(Struct, rename="camel"):
    messages: list[_Message]
    created_at: Moment = None
    name: str | None = None
    system_prompt: str | None = None
    per_chat_prediction_config: _Config | None = None
    user_last_messaged_at: Moment = None
    assistant_last_messaged_at: Moment = None


def read(entry: dict[str, Any]) -> Chat:
    saved = msgspec.convert(entry, _Conversation)
    updated = saved.assistant_last_messaged_at or saved.user_last_messaged_at
    builder = ChatBuilder(("lm studio", saved.created_at or entry), saved.name, saved.created_at, updated)
    builder.add_system(saved.system_prompt)
    for field in (saved.per_chat_prediction_config or _Config()).fields:
        if field.key == "llm.prediction.systemPrompt":
            builder.add_system(text_of(field.value))
    last: str | None = None
    for message in saved.messages:
        ends = [_add(builder, last, number, version) for number, version in enumerate(message.versions)]
        if ends:
            last = ends[message.currently_selected if 0 <= message.currently_selected < len(ends) else -1]
    return builder.finish(last)


def _add(builder: ChatBuilder, parent: str | None, number: int, version: _Version) -> str | None:
    parts = list(_parts(version))
    key, text = (parent, number, parts), "\n".join(part.text for part in parts if isinstance(part, Text))
    if version.role == "system":
        builder.add_system(text)
        return parent
    if version.role == "user":
        files = [
            left_behind(one.name or one.file_identifier or "file") for one in version.content if one.type == "file"
        ]
        return builder.add_prompt(key, parent, text, None, files)
    return builder.add_reply(key, parent, parts, None, version.sender_info.sender_name if version.sender_info else None)


def _parts(version: _Version) -> Iterator[Part]:
    for step in version.steps or [_Step("contentBlock", version.content)]:
        if step.type != "contentBlock":
            continue
        text = "".join(one.text for one in step.content if not one.is_structural)
        yield Reasoning(text.strip()) if step.style and step.style.type == "thinking" else Text(text.strip("\n"))
        for one in step.content:
            if one.type == "toolCallRequest":
                yield call(one.call_id, one.name or "tool", one.parameters)
            elif one.type == "toolCallResult":
                yield Result(text_of(one.content), str(one.call_id or ""), tool=one.name or "tool")
