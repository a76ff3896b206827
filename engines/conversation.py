"""What goes into a reply, how it is steered while it runs, and the events that come out."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from chatui.engines.errors import ChatuiError
from chatui.engines.monitor import Notice, Progress
from chatui.engines.options import Sampling, check

Role = Literal["system", "user", "assistant"]
FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Message:
    role: Role
    content: str
    reasoning: str = ""


@dataclass(frozen=True, kw_only=True)
class Request:
    messages: tuple[Message, ...]
    stop: tuple[str, ...] = ()
    raw: bool = False
    ignore_eos: bool = False
    speculate: bool = True
    top_logprobs: int = 0
    template: str | None = None
    """A built-in template's name or a file, in place of the one that was loaded."""
    thinking: bool | None = None
    """Switches reasoning on or off, where the template has such a switch."""
    resume_ids: tuple[int, ...] = ()
    """The start of the reply, which the model goes on from. Its text is streamed again, as one piece."""

    def __post_init__(self) -> None:
        check("stop", self.stop)
        check("top_logprobs", self.top_logprobs)


@dataclass
class Control:
    """The caller's handle on a running reply. Any thread may assign to it; the loop reads it for every token."""

    sampling: Sampling = field(default_factory=Sampling)
    cancelled: bool = False
    end_thinking: bool = False


@dataclass(frozen=True)
class Prompt:
    """What the model is given. `left_out` counts the oldest messages, the system prompt aside, that did not fit."""

    text: str
    ids: tuple[int, ...]
    left_out: int = 0
    reasoning_end: str | None = None
    """The tag that closes the reasoning block, if the prompt itself opens one."""
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Started:
    """The prompt is built. `left_out` is as in `Prompt`."""

    prompt_token_ids: tuple[int, ...]
    reused_tokens: int
    left_out: int
    seed: int


@dataclass(frozen=True)
class Token:
    """One drawn token. The probabilities are the model's own, and are filled in when the request asks for them."""

    id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Text:
    """Whole characters that are final."""

    text: str
    is_reasoning: bool = False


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

    @property
    def counts(self) -> Usage:
        return self.usage or Usage(len(self.prompt_token_ids), len(self.token_ids))


class BrokenReply(ChatuiError):
    """A server's stream failed part of the way. `reply` holds what had come."""

    def __init__(self, text: str, reply: Reply) -> None:
        super().__init__(text)
        self.reply = reply


Event = Started | Progress | Notice | Token | Text | SamplingChanged | Reply
