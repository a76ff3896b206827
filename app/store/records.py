"""The plain data of a saved chat. Field names are part of the store's and the export's formats."""

import re
import secrets
import time
from datetime import datetime
from typing import Literal, NamedTuple

from msgspec import UNSET, Struct, UnsetType, field, json

from chatui.app import formatting

Value = str | float | int | bool | tuple[str, ...] | None
Ending = Literal["stop", "length", "cancelled", "context", "error", "interrupted"]


def new_message_id() -> str:
    return secrets.token_hex(8)


class Attachment(Struct, frozen=True):
    name: str
    text: str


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

    @property
    def speaker(self) -> str:
        if self.role == "user":
            return "You"
        return formatting.model_label(self.generation.model) if self.generation else "Assistant"

    @property
    def prompt_text(self) -> str:
        """What the model reads: the attached files, then the message."""
        files = (f"{attachment.name}:\n{fenced(attachment.text)}" for attachment in self.attachments)
        return "\n\n".join([*files, self.content])


decode_message = json.Decoder(ChatMessage).decode
decode_tokens = json.Decoder(list[SampledToken]).decode


def fenced(text: str) -> str:
    """`text` as a Markdown code block that nothing in it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    body = text.removesuffix("\n")
    return f"{fence}\n{body}\n{fence}"
