"""The events that `Model.generate` yields."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.messages import Message, ReasoningTags
from chatui.engines.core.options import Sampling
from chatui.engines.core.progress import Notice, Progress
from chatui.engines.core.tools import ToolCall

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Started:
    """The prompt is built. `left_out` is as in `Prompt`."""

    prompt_token_ids: tuple[int, ...]
    reused_tokens: int
    left_out: int
    seed: int
    prompt_time: datetime | None = None


@dataclass(frozen=True)
class Token:
    """One drawn token. The logprobs are the model's own, and are filled in when the request asks for them."""

    id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    text: str = ""
    """Its own text, even if the reply hides it. A character that spans several tokens goes with the last of them."""


@dataclass(frozen=True)
class PromptLogprobs:
    """Each token of the prompt. The first has no logprob."""

    tokens: tuple[Token, ...]


@dataclass(frozen=True)
class Text:
    """Whole characters, which no later token changes."""

    text: str
    is_reasoning: bool = False


@dataclass(frozen=True)
class Reclassified:
    """A server's answer turned out to be reasoning, or the reverse. These two replace all the text so far."""

    text: str
    reasoning: str


@dataclass(frozen=True)
class SamplingChanged:
    """`sampling` applies from the reply's token number `position` on."""

    position: int
    sampling: Sampling


class Usage(NamedTuple):
    prompt_tokens: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class Reply:
    """The last event of every generation that did not raise. `token_ids` leaves out the end token."""

    text: str
    reasoning: str
    finish_reason: FinishReason
    context_full: bool
    seed: int
    prompt_token_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    prefill_s: float
    decode_s: float
    usage: Usage | None = None
    """A server's own counts, as it does not give every id."""
    reasoning_tags: ReasoningTags | None = None
    prompt_time: datetime | None = None
    cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache."""
    tool_calls: tuple[ToolCall, ...] = ()
    stop_string: str = ""
    """The one that ended it."""
    end_token: Token | None = None

    @property
    def message(self) -> Message:
        """The reply as a part of the next request."""
        return Message(
            "assistant",
            self.text,
            self.reasoning,
            reasoning_tags=self.reasoning_tags,
            prompt_time=self.prompt_time,
            tool_calls=self.tool_calls,
        )

    @property
    def counts(self) -> Usage:
        return self.usage or Usage(len(self.prompt_token_ids), len(self.token_ids))


class BrokenReply(ChatuiError):
    """The engine or the server failed in mid-reply. `reply` holds the text so far."""

    def __init__(self, text: str, reply: Reply) -> None:
        super().__init__(text)
        self.reply = reply


Event = (
    Started
    | Progress
    | Notice
    | PromptLogprobs
    | Token
    | Text
    | ToolCall
    | ReasoningTags
    | Reclassified
    | SamplingChanged
    | Reply
)
