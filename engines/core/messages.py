"""What goes into a reply: messages, the request, the prompt made of them, and the handle that steers it."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, get_args

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.option_spec import PanelRow, option, specs_of, validate_fields
from chatui.engines.core.options import LoadOptions, Sampling
from chatui.engines.core.pictures import Picture, PictureSpan
from chatui.engines.core.tools import Tool, ToolCall, as_tool, as_tool_call, json_object
from chatui.engines.core.validation import Number, OneOf, PromptText, Switch, TextList, expect, plain

Role = Literal["system", "user", "assistant", "tool"]


class ReasoningTags(NamedTuple):
    """What the model wrote around its reasoning, whitespace included. As an event, it comes when the answer begins."""

    opening: str
    closing: str


@dataclass(frozen=True)
class Message:
    """With `reasoning_tags` and `prompt_time`, a prompt repeats a reply token for token, and reuses its cache."""

    role: Role
    content: str
    reasoning: str = ""
    reasoning_tags: ReasoningTags | None = field(default=None, kw_only=True)
    prompt_time: datetime | None = field(default=None, kw_only=True)
    """The local time that the template was given for this reply."""
    tool_calls: tuple[ToolCall, ...] = field(default=(), kw_only=True)
    tool_call_id: str = field(default="", kw_only=True)
    """For the role `tool`: the call whose result this is."""
    pictures: tuple[Picture, ...] = field(default=(), kw_only=True)
    """The model sees them before the text."""

    def __post_init__(self) -> None:
        if not (isinstance(self.role, str) and self.role in get_args(Role)):
            raise ChatuiError(
                f"A message's role must be system, user, assistant or tool, not {reprlib.repr(self.role)}."
            )
        expect("A message's content", self.content, str, "text")
        if self.reasoning is None:
            object.__setattr__(self, "reasoning", "")
        expect("A message's reasoning", self.reasoning, str, "text")
        expect("A message's tool_call_id", self.tool_call_id, str, "text")
        object.__setattr__(self, "tool_calls", tuple(map(as_tool_call, _as_tuple("tool_calls", self.tool_calls))))
        if self.tool_calls and self.role != "assistant":
            raise ChatuiError("Only the assistant's messages hold tool calls.")
        given = _as_tuple("pictures", self.pictures)
        pictures = tuple(one if isinstance(one, Picture) else Picture.read(one) for one in given)
        object.__setattr__(self, "pictures", pictures)
        if pictures and self.role != "user":
            raise ChatuiError("Only the user's messages hold pictures.")


def _as_message(given: Any) -> Message:
    if isinstance(given, Message):
        return given
    expect("A message", given, Mapping, "a Message, or a dict with its role and content")
    entries: dict[str, Any] = dict(given)
    role, content = entries.pop("role", None), entries.pop("content", None)
    reasoning = [entries.pop(key, None) for key in ("reasoning", "reasoning_content", "thinking")]
    calls, call_id = entries.pop("tool_calls", None) or (), entries.pop("tool_call_id", None) or ""
    if role == "tool":
        entries.pop("name", None)  # Its call has that.
    if unknown := [key for key, value in entries.items() if value]:
        raise ChatuiError(
            f"A message holds role, content, reasoning, tool_calls and tool_call_id. Remove {reprlib.repr(unknown[0])}."
        )
    if calls and content is None:
        content = ""
    return Message(role, content, next(filter(None, reasoning), ""), tool_calls=calls, tool_call_id=call_id)


def _as_tuple(name: str, given: Any) -> tuple[Any, ...]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise ChatuiError(f"{name} must be a list or a tuple, not {reprlib.repr(given)}.")
    return tuple(given)


@dataclass(frozen=True, kw_only=True)
class Request:
    messages: tuple[Message, ...]
    stop: tuple[str, ...] = option(
        (),
        TextList(),
        "End the reply before this text. Repeatable.",
        PanelRow(
            "prompt", "Stop at", "Texts that end a reply, one to a line; \\n is a new line.", unset="none", order=4
        ),
    )
    thinking: bool | None = option(
        None,
        Switch(negatable=True),
        "Switch reasoning on or off, where the template allows.",
        PanelRow("prompt", "Thinking", "Lets the model reason first, where its template allows.", order=2),
    )
    reasoning_effort: str = option(
        "auto",
        OneOf("auto", "low", "medium", "high"),
        "How long the model reasons, where the template takes that. Default: the template's own.",
        PanelRow("prompt", "Effort", "How long the model reasons, where its template takes that.", order=2),
    )
    raw: bool = option(
        False,
        Switch(),
        "Use no chat template: the model continues the text as written.",
        PanelRow("prompt", "Raw", "Continues your text, with no template."),
    )
    ignore_eos: bool = option(False, Switch(), "Go on past the model's end tokens.")
    speculate: bool = option(
        True, Switch(negatable=True), "Check guessed tokens in batches: the same reply, sooner. Default: on."
    )
    top_logprobs: int = option(0, Number(0, 1000, whole=True), "Record the N likeliest tokens at each step.")
    picture_detail: str = option(
        "auto",
        OneOf("auto", "low", "high"),
        "How finely the model sees pictures. Default: low on a CPU, and high elsewhere.",
        PanelRow("prompt", "Pictures", order=7),
    )
    regex: str = option(
        "",
        PromptText(),
        "A regular expression that the whole answer must match.",
        PanelRow("prompt", "Regex", unset="none", order=6),
    )
    schema: Mapping[str, Any] | None = field(default=None, hash=False)
    """The JSON Schema that the answer must keep to."""
    tools: tuple[Tool, ...] = ()
    required_tools: tuple[str, ...] = ()
    """The reply must call one of the tools with these names."""
    truncate: bool = True
    """Whether the oldest turns may be left out when the context is full."""
    prompt_ids: tuple[int, ...] = ()
    """The exact prompt, in place of `messages`."""
    prompt_logprobs: bool = False
    """Asks for `PromptLogprobs`. The prompt is then read a few tokens at a time, and not from the cache."""
    template: str | None = None
    """A built-in template's name or a file, in place of the one that was loaded."""
    resume_ids: tuple[int, ...] = ()
    """The start of the reply, which the model continues. Its text is streamed again, as one piece."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", tuple(map(_as_message, _as_tuple("messages", self.messages))))
        for name in ("resume_ids", "prompt_ids"):
            object.__setattr__(self, name, tuple(map(plain, _as_tuple(name, getattr(self, name)))))
            for token in getattr(self, name):
                expect(f"Each of {name}", token, int, "a whole number")
        # From Python, a request's switches take any value that has a truth value.
        checked = [spec for spec in specs_of(Request).values() if not isinstance(spec.allowed, Switch)]
        validate_fields(self, [*checked, specs_of(LoadOptions)["template"]])
        object.__setattr__(self, "tools", tuple(map(as_tool, _as_tuple("tools", self.tools))))
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise ChatuiError("Two tools have the same name. Rename one.")
        object.__setattr__(self, "required_tools", _as_tuple("required_tools", self.required_tools))
        if unknown := [name for name in self.required_tools if all(name != tool.name for tool in self.tools)]:
            raise ChatuiError(f"The required tool {reprlib.repr(unknown[0])} is not among the tools. Add it.")
        if self.schema is not None:
            object.__setattr__(self, "schema", json_object("The schema", self.schema))
            if self.regex:
                raise ChatuiError("An answer can keep to a schema or to a regex, not to both. Remove one.")

    @property
    def is_constrained(self) -> bool:
        return self.schema is not None or bool(self.regex or self.required_tools)

    def require_messages(self) -> None:
        if not self.messages:
            raise ChatuiError("There is no message to answer. Send one first.")


@dataclass
class Control:
    """The caller's handle on a running reply. Any thread may assign to it; the loop reads it for every token."""

    sampling: Sampling = field(default_factory=Sampling)
    cancelled: bool = False
    end_thinking: bool = False


GUEST = "guest"
"""The owner of the server's requests. They share no KV cache with the user's chats, and none is kept on disk.

Otherwise a client could read a chat token by token, from how much of each guess was cached.
"""


ONE_OFF = "one-off"
"""The owner of a request that nothing follows, such as for a title. Its KV cache is dropped, and so displaces none."""


@dataclass(frozen=True, eq=False)
class Submission:
    """A request on its way to a model that may be generating other replies."""

    request: Request
    control: Control
    owner: str = ""
    """The id of its saved chat, by which `Model.save_state` finds its KV cache."""

    def check(self) -> None:
        expect("request", self.request, Request, "a Request")
        expect("control", self.control, Control, "a Control")
        expect("control.sampling", self.control.sampling, Sampling, "a Sampling")


@dataclass(frozen=True)
class Prompt:
    """What the model is given. `left_out` counts the oldest messages, the system prompt aside, that did not fit."""

    text: str
    ids: tuple[int, ...]
    left_out: int = 0
    opened: str = ""
    """The tag and whitespace with which the prompt itself opens a reasoning block."""
    reply_start: str = ""
    """Text that the reply is made to begin with."""
    notices: tuple[str, ...] = ()
    time: datetime | None = None
    """The time that the template was given, if it asked."""
    pictures: tuple[PictureSpan, ...] = ()

    @property
    def cache_ids(self) -> list[int]:
        """`ids`, with those of each picture its own."""
        ids = list(self.ids)
        for picture in self.pictures:
            for position, own in zip(picture.positions, picture.cache_ids, strict=True):
                ids[position] = own
        return ids
