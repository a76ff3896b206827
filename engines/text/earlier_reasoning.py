"""Passing earlier replies' reasoning to the template, which keeps or drops it as its model was trained."""

import re
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import chain

from chatui.engines.core.messages import Message
from chatui.engines.text.reasoning import default_tags, open_block
from chatui.engines.text.special_tokens import REASONING_TAGS
from chatui.engines.text.template import ChatTemplate


def reasoning_tag(template: ChatTemplate, control_tokens: Container[str]) -> str | None:
    """The tag with which this model opens its reasoning, if anything shows that it has one."""
    in_template = (opening for opening, end in REASONING_TAGS.items() if end in template.source)
    in_vocabulary = (opening for opening, end in REASONING_TAGS.items() if end in control_tokens)
    return next(in_template, None) or next(in_vocabulary, None)


def with_reasoning_inline(message: Message, tag: str | None) -> Message:
    """The reply as the model wrote it, for a template that reads no reasoning field."""
    tags = message.reasoning_tags
    if tags and not tags.closing.rstrip().endswith(tuple(REASONING_TAGS.values())):  # Another model's own markup.
        tags = None
    if tag and not (tags and tag in tags.opening):  # Another model wrote it, or it is not known how.
        tags = default_tags(tag) if message.reasoning else None
    if not tags or message.role != "assistant":
        return message
    return replace(message, content=tags.opening + message.reasoning + tags.closing + message.content, reasoning="")


def kept_reasoning_once(text: str, replies: Sequence[Message]) -> bool:
    """Whether a template that was given `replies` inline kept their reasoning in `text`.

    Not if it put a block of its own in front of theirs, as some do while thinking is off.
    """
    thoughts = [reply.reasoning.strip() for reply in replies]
    second_blocks = (
        re.finditer(rf"{re.escape(end)}\s*{re.escape(start)}\s*", text) for start, end in REASONING_TAGS.items()
    )
    is_doubled = any(text.startswith(tuple(thoughts), block.end()) for block in chain(*second_blocks))
    return any(thought in text for thought in thoughts) and not is_doubled


def forced_reply_start(text: str, messages: Sequence[Message], tag: str | None) -> str:
    """What must begin the reply when thinking is switched on. After a reply without reasoning, models leave it out."""
    is_decided = open_block(text) or text.rstrip().endswith(tuple(REASONING_TAGS.values()))
    has_reply_without_reasoning = any(message.role == "assistant" and not message.reasoning for message in messages)
    return default_tags(tag).opening if tag and has_reply_without_reasoning and not is_decided else ""
