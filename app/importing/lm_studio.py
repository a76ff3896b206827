"""LM Studio's `*.conversation.json`. Each message has versions, and the chat goes on from the selected one."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct

from chatui.app.importing.builder import ChatBuilder, Moment, Part, Reasoning, Result, Text, call, left_behind, text_of
from chatui.app.store.chat import Chat
from chatui.app.store.records import Outcome

_STEP_TIME = re.compile(r"(\d{13})-")
_OUTCOMES: dict[str, Outcome] = {"toolCallFailed": "failed", "toolCallDenied": "refused"}


class _Content(Struct, rename="camel"):
    type: str = "text"
    text: str = ""
    is_structural: bool = False
    name: str | None = None
    call_id: int | str | None = None
    tool_call_request_id: str | None = None
    parameters: Any = None
    content: Any = None
    file_identifier: str | None = None

    @property
    def id(self) -> str:
        return str(self.call_id or self.tool_call_request_id or "")


class _Style(Struct):
    type: str = ""


class _Status(Struct):
    type: str = ""


class _StatusState(Struct):
    status: _Status | None = None


class _Model(Struct):
    identifier: str | None = None


class _Step(Struct, rename="camel"):
    type: str = ""
    step_identifier: str = ""
    """The milliseconds since 1970, a dash, and a random number."""
    content: list[_Content] = []
    style: _Style | None = None
    gen_info: _Model | None = None
    call_id: int | str | None = None
    status_state: _StatusState | None = None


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
    pinned: bool | None = False
    system_prompt: str | None = None
    per_chat_prediction_config: _Config | None = None
    user_last_messaged_at: Moment = None
    assistant_last_messaged_at: Moment = None


def read(entry: dict[str, Any]) -> Chat:
    saved = msgspec.convert(entry, _Conversation)
    updated = saved.assistant_last_messaged_at or saved.user_last_messaged_at
    title = None if saved.name == "Untitled" else saved.name
    builder = ChatBuilder(("lm studio", saved.created_at or entry), title, saved.created_at, updated)
    config = {field.key: field.value for field in (saved.per_chat_prediction_config or _Config()).fields}
    builder.add_system(text_of(config.get("llm.prediction.systemPrompt", saved.system_prompt)))
    last: str | None = None
    for message in saved.messages:
        ends = [_add(builder, last, number, version) for number, version in enumerate(message.versions)]
        if ends:
            last = ends[message.currently_selected if 0 <= message.currently_selected < len(ends) else -1]
    return builder.finish(last, pinned=bool(saved.pinned))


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
    return builder.add_reply(key, parent, parts, _began(version), _model(version))


def _began(version: _Version) -> Moment:
    found = _STEP_TIME.match(version.steps[0].step_identifier) if version.steps else None
    return int(found[1]) if found else None


def _model(version: _Version) -> str | None:
    if version.sender_info and version.sender_info.sender_name:
        return version.sender_info.sender_name
    return next((step.gen_info.identifier for step in version.steps if step.gen_info), None)


def _parts(version: _Version) -> Iterator[Part]:
    statuses = {str(step.call_id): step.status_state.status for step in version.steps if step.status_state}
    for step in version.steps or [_Step(type="contentBlock", content=version.content)]:
        if step.type != "contentBlock":
            continue
        text = "".join(one.text for one in step.content if not one.is_structural)
        yield Reasoning(text.strip()) if step.style and step.style.type == "thinking" else Text(text.strip("\n"))
        for one in step.content:
            if one.type == "toolCallRequest":
                yield call(one.id, one.name or "tool", one.parameters)
            elif one.type == "toolCallResult":
                outcome = _OUTCOMES.get((statuses.get(one.id) or _Status()).type, "done")
                yield Result(_result_text(one.content), one.id, outcome, one.name or "tool")


def _result_text(content: Any) -> str:
    """An MCP server's list of parts is kept as a string of JSON."""
    with suppress(msgspec.DecodeError, TypeError):
        parts = msgspec.json.decode(content, type=list[dict[str, Any]])
        if parts and all(part.get("type") in ("text", "image") for part in parts):
            return text_of(parts)
    return text_of(content)
