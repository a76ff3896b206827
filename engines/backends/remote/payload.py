"""The body of a chat request, in the dialect of its server."""

import base64
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.messages import Message, Request
from chatui.engines.core.options import Sampling
from chatui.engines.core.pictures import Picture

MAX_TOP_LOGPROBS = 20
_OFF = asdict(Sampling()) | {"ignore_eos": False}
_BEYOND_OPENAI = {name: name for name in ("top_k", "min_p", "repetition_penalty", "ignore_eos")}
_DRY = {name: name for name in ("dry_multiplier", "dry_base", "dry_allowed_length")}
_REPEAT = {"repetition_penalty": "repeat_penalty"}


@dataclass(frozen=True)
class Dialect:
    settings: dict[str, str]
    """Those beyond OpenAI's that the server takes, and its names for them."""
    thinking: tuple[str, ...] = ("chat_template_kwargs",)
    """The fields that switch reasoning off."""
    reasoning_field: str = ""
    """Where it takes an earlier reply's reasoning, for its template."""
    sends_off_values: bool = True
    """Otherwise the server's own default would apply."""
    always: dict[str, object] = field(default_factory=dict)


_UNKNOWN = Dialect(_BEYOND_OPENAI, ("chat_template_kwargs", "reasoning_effort"), sends_off_values=False)
DIALECTS = {
    "vllm": Dialect(_BEYOND_OPENAI, reasoning_field="reasoning_content"),
    "sglang": Dialect(_BEYOND_OPENAI, reasoning_field="reasoning_content"),
    "llamacpp": Dialect(
        _BEYOND_OPENAI | _DRY | _REPEAT, reasoning_field="reasoning_content", always={"return_progress": True}
    ),
    "ollama": Dialect({}, ("reasoning_effort",), reasoning_field="reasoning"),
    "lmstudio": Dialect({"top_k": "top_k", "min_p": "min_p"} | _REPEAT, _UNKNOWN.thinking, sends_off_values=False),
}


def wire_messages(messages: Sequence[Message], server: str, detail: str = "auto") -> list[dict[str, Any]]:
    """Earlier reasoning goes back in a field, and the server's template decides about it."""
    key, sent = DIALECTS.get(server, _UNKNOWN).reasoning_field, []
    for message in messages:
        texts = {"role": message.role, "content": message.content}
        if message.reasoning and key:
            texts[key] = message.reasoning
        if message.role == "tool":
            texts["tool_call_id"] = message.tool_call_id
        entry: dict[str, Any] = {name: text.encode(errors="replace").decode() for name, text in texts.items()}
        if message.pictures:
            parts = [_picture_part(picture, detail) for picture in message.pictures]
            entry["content"] = [*parts, {"type": "text", "text": entry["content"]}]
        if message.tool_calls:
            entry["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
                }
                for call in message.tool_calls
            ]
        sent.append(entry)
    return sent


def _picture_part(picture: Picture, detail: str) -> dict[str, Any]:
    url = f"data:{picture.media_type};base64,{base64.b64encode(picture.data).decode()}"
    return {"type": "image_url", "image_url": {"url": url} | ({} if detail == "auto" else {"detail": detail})}


def _constraints(server: str, request: Request) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if request.tools:
        fields["tools"] = [{"type": "function", "function": tool.declaration} for tool in request.tools]
    if required := request.required_tools:
        fields["tools"] = [tool for tool in fields["tools"] if tool["function"]["name"] in required]
        fields["tool_choice"] = "required"
    if request.schema is not None:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
    elif request.regex and server == "vllm":
        fields["structured_outputs"] = {"regex": request.regex}
    elif request.regex and server == "sglang":
        fields["regex"] = request.regex
    elif request.regex:
        raise ChatuiError("This server's API takes no regex. Use a schema with a pattern, or a local model.")
    return fields


def build_body(
    model: str, server: str, messages: Sequence[Message], request: Request, sampling: Sampling, seed: int
) -> dict[str, Any]:
    """Stop strings are not sent: they are matched here, as for a local model."""
    dialect = DIALECTS.get(server, _UNKNOWN)
    body: dict[str, Any] = {
        "model": model,
        "messages": wire_messages(messages, server, request.picture_detail),
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": sampling.temperature,
        "top_p": max(sampling.top_p, 1e-6),  # Some servers refuse 0.
        "seed": seed,
        **dialect.always,
        **_constraints(server, request),
    }
    values = _values(request, sampling)
    body |= {key: values[key] for key in ("max_tokens", "presence_penalty", "frequency_penalty") if values[key]}
    for key, name in dialect.settings.items():
        if dialect.sends_off_values or values[key] != _OFF[key]:
            is_top_k_off = key == "top_k" and values[key] == 0
            body[name] = -1 if is_top_k_off else values[key]
    if dialect is _UNKNOWN and "repetition_penalty" in body:
        body["repeat_penalty"] = body["repetition_penalty"]
    if request.top_logprobs and not (request.tools and server == "llamacpp"):  # It refuses the two together.
        body |= {"logprobs": True, "top_logprobs": min(request.top_logprobs, MAX_TOP_LOGPROBS)}
    if request.thinking is not None and "chat_template_kwargs" in dialect.thinking:
        body["chat_template_kwargs"] = {"enable_thinking": request.thinking}
    if request.reasoning_effort != "auto":
        body["reasoning_effort"] = request.reasoning_effort
    if request.thinking is False and "reasoning_effort" in dialect.thinking:
        body["reasoning_effort"] = "none"
    return body


def unsupported_notices(server: str, request: Request, sampling: Sampling) -> Iterator[str]:
    """What the user asked for that this server cannot do, or may not."""
    dialect, values = DIALECTS.get(server, _UNKNOWN), _values(request, sampling)
    if request.raw or request.template:
        yield "A server applies its own chat template, so raw mode and other templates have no effect."
    if request.is_constrained:
        yield "The server holds the answer to the schema or regex, and may pass over parts that it cannot enforce."
    if sampling.dry_multiplier and "dry_multiplier" not in dialect.settings:
        yield "This server has no DRY penalty, so that setting has no effect."
    chosen = [key for key in _BEYOND_OPENAI if values[key] != _OFF[key]]
    if lacking := [key for key in chosen if key not in dialect.settings]:
        yield f"This server's API has no {' or '.join(lacking)}, so that has no effect."
    if request.thinking is not None:
        chosen.append("thinking")
    if chosen and dialect is _UNKNOWN:
        yield f"OpenAI's API has no {' or '.join(chosen)}. It is sent, but this server may ignore it."
    if request.top_logprobs > MAX_TOP_LOGPROBS:
        yield f"A server gives at most the {MAX_TOP_LOGPROBS} likeliest tokens."


def _values(request: Request, sampling: Sampling) -> dict[str, Any]:
    return asdict(sampling) | {"ignore_eos": request.ignore_eos}
