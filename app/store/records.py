"""The plain data of a saved chat. Field names are part of the store's and the export's formats."""

import base64
import re
import secrets
import time
from datetime import datetime
from typing import Any, Literal, NamedTuple

from msgspec import UNSET, Struct, UnsetType, field, json

from chatui.app import formatting
from chatui.engines.core.messages import Message, ReasoningTags
from chatui.engines.core.pictures import Picture
from chatui.engines.core.tools import ToolCall

Value = str | float | int | bool | tuple[str, ...] | None
Ending = Literal["stop", "length", "cancelled", "context", "error", "interrupted"]
Outcome = Literal["not run", "done", "failed", "refused", "stopped"]


def new_message_id() -> str:
    return secrets.token_hex(8)


class Attachment(Struct, frozen=True, omit_defaults=True):
    name: str
    text: str
    picture: str = ""
    """A PNG or JPEG file in Base64, in place of a text."""
    mention: str = ""
    """The folder or pattern that found it, if it was not named itself."""
    folder: str = ""
    """Where a relative name was looked up."""
    taken: str = ""
    """If `text` is only an excerpt: which, in words."""
    whole_digest: str = ""
    """Of the text that an excerpt was taken from."""

    @property
    def label(self) -> str:
        return f"{self.name} ({self.taken})" if self.taken else self.name

    def as_picture(self) -> Picture:
        """One that a damaged store has spoiled fails when it is looked at."""
        digits = re.sub("[^A-Za-z0-9+/]", "", self.picture)
        return Picture(base64.b64decode(digits[: len(digits) - (len(digits) % 4 == 1)] + "=="))


class Call(Struct, kw_only=True):
    """A tool call in a reply, with its result."""

    id: str
    name: str
    arguments: dict[str, Any]
    outcome: Outcome = "not run"
    result: str = ""

    @classmethod
    def of(cls, call: ToolCall) -> "Call":
        return cls(id=call.id, name=call.name, arguments=dict(call.arguments))

    @property
    def arguments_text(self) -> str:
        return json.format(json.encode(self.arguments), indent=0).decode()

    @property
    def for_model(self) -> str:
        if self.outcome == "done":
            return self.result
        return f"Error: {self.result or f'the call was {self.outcome}.'}"


class Candidate(NamedTuple):
    id: int
    text: str
    logprob: float


class SampledToken(NamedTuple):
    """A token of a reply and the likeliest ones at its position. With their text, no model is needed to show them."""

    id: int
    text: str
    logprob: float | None
    candidates: tuple[Candidate, ...]


class SettingChange(Struct, frozen=True):
    """Settings that took new values from token `position` on, `offset` characters into the reply's text."""

    position: int
    offset: int
    values: dict[str, Value]
    reasoning_offset: int | UnsetType = UNSET
    """If the model was still reasoning: how many characters into that."""


class Generation(Struct, kw_only=True):
    """How a reply was made. It counts as interrupted until its real ending is saved."""

    model: str
    settings: dict[str, Value] = {}
    ending: Ending = "interrupted"
    changes: list[SettingChange] = []
    prompt_tokens: int = 0
    tokens: int = 0
    left_out: int = 0
    prefill_s: float = 0.0
    tokens_per_s: float = 0.0
    reasoning_tokens: int = 0
    reasoning_s: float = 0.0
    reasoning_tags: tuple[str, str] | UnsetType = UNSET
    """What the model wrote before and after its reasoning."""
    prompt_time: datetime | UnsetType = UNSET
    """The local time that a template with a date in it was given."""

    @property
    def figures(self) -> list[str]:
        """Its length and its speed in words, where they are known."""
        figures = []
        if self.tokens:
            figures.append(formatting.count(self.tokens, "token"))
        if self.tokens_per_s:
            figures.append(formatting.speed(self.tokens_per_s))
        return figures


class ChatMessage(Struct, kw_only=True, eq=False):
    id: str = field(default_factory=new_message_id)
    parent: str | None = None
    role: Literal["user", "assistant"]
    content: str = ""
    reasoning: str = ""
    created: float = field(default_factory=time.time)
    attachments: tuple[Attachment, ...] = ()
    generation: Generation | None = None
    edited: bool = False
    copy_of: str | None = None
    """Set where a branch repeats a message of another branch, whose tokens it shares."""
    tool_calls: list[Call] | UnsetType = UNSET
    """The reply that follows from their results is this one's child."""
    asks_for_summary: bool | UnsetType = UNSET
    """Once it is answered, the model reads nothing from before it."""

    @property
    def calls(self) -> list[Call]:
        return self.tool_calls or []

    @property
    def speaker(self) -> str:
        if self.role == "user":
            return "You"
        return formatting.model_label(self.generation.model) if self.generation else "Assistant"

    @property
    def prompt_text(self) -> str:
        """What the model reads: the attached files, then the message."""
        files = (f"{one.label}:\n{fenced(one.text)}" for one in self.attachments if not one.picture)
        return "\n\n".join([*files, self.content])

    def for_model(self) -> list[Message]:
        """Itself and the results of its calls. A reply with no answer in it gives none."""
        if not (self.content or self.attachments or self.calls):
            return []
        tags, time = (self.generation.reasoning_tags, self.generation.prompt_time) if self.generation else (None, None)
        is_reply = self.role == "assistant"
        calls = self.calls if is_reply else []
        message = Message(
            self.role,
            self.prompt_text,
            self.reasoning,
            reasoning_tags=ReasoningTags(*tags) if tags else None,
            prompt_time=time or None,
            tool_calls=tuple(ToolCall(call.name, call.arguments, call.id) for call in calls),
            pictures=tuple(one.as_picture() for one in self.attachments if one.picture and not is_reply),
        )
        return [message, *(Message("tool", call.for_model, tool_call_id=call.id) for call in calls)]


decode_message = json.Decoder(ChatMessage).decode
decode_tokens = json.Decoder(list[SampledToken]).decode


def fenced(text: str) -> str:
    """`text` as a Markdown code block that nothing in it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    body = text.removesuffix("\n")
    return f"{fence}\n{body}\n{fence}"
