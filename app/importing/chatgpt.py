"""ChatGPT's `conversations.json`. Each thought, call and result is a node of the tree, like a message."""

import re
from collections import Counter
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
)
from chatui.app.store.chat import Chat
from chatui.app.store.records import Attachment

_CITATION = re.compile(" ?(\ue200[^\ue201]*\ue201|【[\\d:]+†[^】]*】)")  # Markup that only its own page can draw.


class _Author(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    name: str | None = None


class _Thought(Struct):
    summary: str | None = None
    content: str | None = None


class _Content(Struct):
    content_type: str = "text"
    parts: list[str | dict[str, Any] | None] | None = None
    text: str | None = None
    result: str | None = None
    thoughts: list[_Thought] = []
    user_instructions: str | None = None
    user_profile: str | None = None


class _File(Struct):
    name: str | None = None


class _Metadata(Struct):
    model_slug: str | None = None
    attachments: list[_File] | None = None
    is_visually_hidden_from_conversation: bool | None = False
    is_user_system_message: bool | None = False


class _Message(Struct):
    author: _Author
    content: _Content
    create_time: Moment = None
    recipient: str | None = None
    metadata: _Metadata | None = None


class _Node(Struct):
    parent: str | None = None
    message: _Message | None = None


class _Conversation(Struct):
    mapping: dict[str, _Node]
    id: str | None = None
    conversation_id: str | None = None
    title: str | None = None
    create_time: Moment = None
    update_time: Moment = None
    current_node: str | None = None
    pinned_time: Moment = None


def read(entry: dict[str, Any]) -> Chat:
    saved = msgspec.convert(entry, _Conversation)
    key = saved.conversation_id or saved.id or (saved.create_time, next(iter(saved.mapping), ""))
    builder = ChatBuilder(("chatgpt", key), saved.title, saved.create_time, saved.update_time)
    children = Counter(node.parent for node in saved.mapping.values())
    before_a_prompt = {node.parent for node in saved.mapping.values() if _role(node) == "user"}
    # By node: the last message that was added, and the parts of the reply that is still being gathered.
    reached: dict[str | None, tuple[str | None, list[Part], _Message | None]] = {}
    for name in parents_first({name: node.parent for name, node in saved.mapping.items()}):
        node = saved.mapping[name]
        last, parts, reply = reached.get(node.parent, (None, [], None))
        if message := node.message:
            content, metadata = message.content, message.metadata or _Metadata()
            if content.content_type == "user_editable_context":
                builder.add_system(content.user_profile)
                builder.add_system(content.user_instructions)
            elif _role(node) == "system":  # The hidden ones are ChatGPT's own instructions to its model.
                if metadata.is_user_system_message or not metadata.is_visually_hidden_from_conversation:
                    builder.add_system(_text(content))
            elif _role(node) != "user":
                parts, reply = [*parts, *_parts(message)], message if _role(node) == "assistant" else reply
            elif not metadata.is_visually_hidden_from_conversation:
                last = builder.add_prompt(name, last, _text(content), message.create_time, _files(content, metadata))
        shares_reasoning = children[name] > 1 and all(isinstance(part, Reasoning) for part in parts)
        if name in before_a_prompt or name == saved.current_node or (children[name] != 1 and not shares_reasoning):
            model = reply.metadata.model_slug if reply and reply.metadata else None
            last, parts = builder.add_reply(name, last, parts, reply.create_time if reply else None, model), []
        reached[name] = last, parts, reply
    current = reached[saved.current_node][0] if saved.current_node in reached else None
    return builder.finish(current, pinned=bool(saved.pinned_time))


def _role(node: _Node) -> str:
    return node.message.author.role if node.message else ""


def _text(content: _Content) -> str:
    """A part that is an object is a picture, or speech with its transcript."""
    texts = [part.get("text") if isinstance(part, dict) else part for part in content.parts or ()]
    return "\n".join(text for text in (*texts, content.text, content.result) if text and isinstance(text, str))


def _files(content: _Content, metadata: _Metadata) -> list[Attachment]:
    names = [file.name or "file" for file in metadata.attachments or ()]
    pictures = [part for part in content.parts or () if isinstance(part, dict) and "width" in part]
    return [left_behind(name) for name in names or ["picture"] * len(pictures)]


def _parts(message: _Message) -> Iterator[Part]:
    text = _text(message.content)
    if message.author.role == "tool":
        has_failed = message.content.content_type == "system_error"
        yield Result(text, None, "failed" if has_failed else "done", message.author.name or "tool")
    elif message.recipient not in (None, "all"):
        yield call(None, str(message.recipient), text)
    else:
        yield from (Reasoning(thought.content or thought.summary or "") for thought in message.content.thoughts)
        if text:
            yield Text(_CITATION.sub("", text))
