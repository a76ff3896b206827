"""The one inner request that every dialect becomes, and the parts of that translation which they share."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from chatui.app.config import LayeredSettings
from chatui.app.server import limits
from chatui.app.server.errors import invalid
from chatui.engines.core.messages import Message, Request
from chatui.engines.core.pictures import Picture
from chatui.engines.core.tools import Tool

_EFFORTS = {"minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}


@dataclass(kw_only=True)
class ApiRequest:
    model: str
    prompts: list[Request]
    """Each gets `n` replies."""
    sampling: dict[str, Any]
    """The fields of `Sampling` that the client set."""
    stream: bool
    n: int = 1
    prefill: str = ""
    """The start of the answer, which the client wrote and does not get back."""
    thinking_budget: int | None = None
    single_call: bool = False
    notices: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not 1 <= len(self.prompts) * self.n <= limits.CHOICES:
            raise invalid(f"A request may ask for 1 to {limits.CHOICES} replies, counting its prompts times n.")


def chat_prompt(defaults: LayeredSettings, messages: Iterable[Message], **fields: Any) -> Request:
    """`fields` are those of `Request`. Where one is None, the server's own flag applies."""
    ordered = _with_one_system_prompt(list(messages), defaults.system)
    if all(message.role == "system" for message in ordered):
        raise invalid("There is no message to answer. Send one from the user.")
    request = defaults.request(tuple(ordered))
    if fields.get("schema") is not None or fields.get("tools"):
        request = replace(request, schema=None, regex="")
    return _with_fields(request, fields)


def raw_prompt(defaults: LayeredSettings, prompt: str | Sequence[int], **fields: Any) -> Request:
    messages = (Message("user", prompt),) if isinstance(prompt, str) else ()
    if not prompt:
        raise invalid("A prompt is empty. Give the model some text to start from.")
    ids = () if isinstance(prompt, str) else tuple(prompt)
    return _with_fields(defaults.request(messages), fields | {"raw": True, "prompt_ids": ids})


def _with_fields(request: Request, fields: dict[str, Any]) -> Request:
    return replace(request, truncate=False, **{key: value for key, value in fields.items() if value is not None})


def _with_one_system_prompt(messages: list[Message], default: str) -> list[Message]:
    """Later ones stay in place, as the user's. Many templates refuse them, and moving them would cost the cache."""
    leading = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
    system = "\n\n".join(message.content for message in messages[:leading] if message.content) or default
    rest = (replace(message, role="user") if message.role == "system" else message for message in messages[leading:])
    return [*([Message("system", system)] if system else []), *rest]


def stop_strings(given: str | Sequence[str] | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    stops = tuple(filter(None, [given] if isinstance(given, str) else given))
    if len(stops) > limits.STOP_STRINGS:
        raise invalid(f"A request may have up to {limits.STOP_STRINGS} stop strings.")
    return stops


def effort_fields(effort: str | None) -> dict[str, Any]:
    if effort is None:
        return {}
    if effort == "none":
        return {"thinking": False}
    if effort not in _EFFORTS:
        raise invalid(f"The reasoning effort must be none or one of {', '.join(_EFFORTS)}.")
    return {"thinking": True, "reasoning_effort": _EFFORTS[effort]}


def tool_fields(tools: Sequence[Tool], mode: str, name: str | None = None) -> dict[str, Any]:
    """`mode` is auto, none or required. With `name`, that tool is required."""
    if mode not in ("auto", "none", "required"):
        raise invalid("tool_choice must be auto, none, required, or name one function.")
    if mode == "required" and not tools:
        raise invalid("tool_choice requires a call, but the request has no tools.")
    required = (name,) if name else tuple(tool.name for tool in tools) if mode == "required" else ()
    return {} if mode == "none" else {"tools": tuple(tools), "required_tools": required}


class PictureReader:
    """Those of one request. They come as Base64 alone, so that a request cannot name a file or a URL."""

    def __init__(self) -> None:
        self._count = 0

    def from_url(self, url: str | None) -> Picture:
        start, _, data = (url or "").partition(",")
        if not (start.startswith("data:") and start.endswith(";base64")):
            raise invalid("The server reads no file and fetches no URL. Send the picture itself, as Base64.")
        return self.from_base64(data)

    def from_base64(self, data: str) -> Picture:
        self._count += 1
        if self._count > limits.PICTURES:
            raise invalid(f"A request may hold up to {limits.PICTURES} pictures.")
        try:
            return Picture.read(base64.b64decode(data))
        except ValueError:
            raise invalid("A picture's data is not Base64.") from None


def message_with(role: str, parts: Iterable[str | Picture], **fields: Any) -> list[Message]:
    """Only the user's messages hold pictures, so those in a tool's result follow it in one."""
    given = list(parts)
    text = "\n".join(part for part in given if isinstance(part, str))
    pictures = tuple(part for part in given if isinstance(part, Picture))
    role = "system" if role == "developer" else role
    if role == "tool" and pictures:
        return [Message("tool", text, **fields), Message("user", "", pictures=pictures)]
    return [Message(role, text, pictures=pictures, **fields)]  # type: ignore[arg-type]
