"""The body of a chat request, in the dialect of its server."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from chatui.engines.conversation import Message, Request
from chatui.engines.options import Sampling
from chatui.engines.text.fitting import first_kept
from chatui.engines.text.prompt import MAX_REPLY_ROOM

MAX_TOP_LOGPROBS = 20
_BYTES_PER_TOKEN = 3.5
_TOKENS_PER_MESSAGE = 5
_VLLM = {name: name for name in ("top_k", "min_p", "repetition_penalty", "ignore_eos")}
_DRY = {name: name for name in ("dry_multiplier", "dry_base", "dry_allowed_length")}
# By a model's `owned_by`: the settings beyond OpenAI's that the server takes, and its names for them.
_DIALECTS = {"vllm": _VLLM, "sglang": _VLLM, "llamacpp": _VLLM | _DRY | {"repetition_penalty": "repeat_penalty"}}
_OFF = asdict(Sampling()) | {"ignore_eos": False}
_ESSENTIAL = ("model", "messages", "stream")


def estimated_tokens(text: str) -> int:
    return round(len(text.encode(errors="replace")) / _BYTES_PER_TOKEN)


def estimated_prompt_tokens(messages: Sequence[Message]) -> int:
    return sum(estimated_tokens(message.content) + _TOKENS_PER_MESSAGE for message in messages)


def fitted(messages: Sequence[Message], context: int) -> tuple[list[Message], int]:
    """The messages to send, and how many old ones are left out. Only the server can count, so this goes by bytes."""
    system = [message for message in messages[:1] if message.role == "system"]
    turns = messages[len(system) :]
    budget = context - min(context // 4, MAX_REPLY_ROOM) - estimated_prompt_tokens(system)
    start = first_kept(turns, context, lambda at: estimated_prompt_tokens(turns[at:]) <= budget) if context else 0
    return [message for message in (*system, *turns[start:]) if message.content or message.role == "user"], start


def build_body(
    model: str, server: str, messages: Sequence[Message], request: Request, sampling: Sampling, seed: int
) -> dict[str, Any]:
    """Stop strings are not sent: they are matched here, as for a local model."""
    body: dict[str, Any] = {
        "model": model,
        "messages": [{"role": one.role, "content": one.content.encode(errors="replace").decode()} for one in messages],
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": sampling.temperature,
        "top_p": max(sampling.top_p, 1e-6),  # Some servers refuse 0.
        "seed": seed,
    }
    values = _values(request, sampling)
    body |= {key: values[key] for key in ("max_tokens", "presence_penalty", "frequency_penalty") if values[key]}
    if dialect := _DIALECTS.get(server):
        # What is off is sent too, or the server's own default would apply.
        body |= {name: values[key] for key, name in dialect.items()} | {"top_k": sampling.top_k or -1}
    else:
        body |= {key: values[key] for key in _VLLM if values[key] != _OFF[key]}
    if request.top_logprobs:
        body |= {"logprobs": True, "top_logprobs": min(request.top_logprobs, MAX_TOP_LOGPROBS)}
    if request.thinking is not None:
        body["chat_template_kwargs"] = {"enable_thinking": request.thinking}
    return body


def limits(server: str, request: Request, sampling: Sampling) -> Iterator[str]:
    """What the user asked for that this server cannot do, or may not."""
    values = _values(request, sampling)
    if request.raw or request.template:
        yield "A server applies its own chat template, so raw mode and other templates have no effect."
    if sampling.dry_multiplier and "dry_multiplier" not in _DIALECTS.get(server, ()):
        yield "This server has no DRY penalty, so that setting has no effect."
    doubtful = [key for key in _VLLM if values[key] != _OFF[key]] + ["thinking"] * (request.thinking is not None)
    if doubtful and server not in _DIALECTS:
        yield f"OpenAI's API has no {' or '.join(doubtful)}. It is sent, but this server may ignore it."
    if request.top_logprobs > MAX_TOP_LOGPROBS:
        yield f"A server gives at most the {MAX_TOP_LOGPROBS} likeliest tokens."


def blamed_fields(body: dict[str, Any], said: str) -> set[str]:
    """The optional fields that a server's refusal names. One that lists them all only repeats the request."""
    if '"role"' in said or "'role'" in said:
        said = re.split("[\"'](?:input|body)[\"']: ?{", said)[0]
    named = {key for key in body if key not in _ESSENTIAL and re.search(rf"\b{key}\b", said, re.IGNORECASE)}
    return named | {"logprobs", "top_logprobs"} if named & {"logprobs", "top_logprobs"} else named


def _values(request: Request, sampling: Sampling) -> dict[str, Any]:
    return asdict(sampling) | {"ignore_eos": request.ignore_eos}
