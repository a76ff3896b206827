"""What one line of a batch asks for."""

import json
import reprlib
from typing import Any

from chatui.app.cli.batch_file import MAX_LINE_CHARACTERS
from chatui.app.config import (
    CHAT_OPTIONS,
    LOAD_OPTIONS,
    REQUEST_OPTIONS,
    SAMPLING_OPTIONS,
    LayeredSettings,
    checked_value,
    nearest,
)
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.messages import Control, Message, Request, Submission
from chatui.engines.core.options import Sampling
from chatui.engines.core.validation import PromptText, expect

_OWN_KEYS = ("id", "prompt", "messages")
_OPTIONS = SAMPLING_OPTIONS | REQUEST_OPTIONS | CHAT_OPTIONS


def read_fields(text: str) -> dict[str, Any]:
    """A line that begins with a brace is a JSON object, whose nulls count as left out. Any other is a prompt."""
    if len(text) > MAX_LINE_CHARACTERS:
        raise ChatuiError(f"The line has more than {MAX_LINE_CHARACTERS:,} characters. Send a part of it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ChatuiError(f"The line is not UTF-8 text (see column {error.start + 1}). Save it as UTF-8.") from None
    if not text.lstrip().startswith("{"):
        return {"prompt": text}
    try:
        fields = {key: value for key, value in json.loads(text).items() if value is not None}
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep or long"
        raise ChatuiError(
            f'The line is not valid JSON ({cause}). A prompt that begins with {{ goes into {{"prompt": "..."}}.'
        ) from None
    if type(fields.get("id", "")) not in (str, int):
        raise ChatuiError(f"id must be text or a whole number, not {reprlib.repr(fields['id'])}.")
    return fields


def as_submission(fields: dict[str, Any], flags: LayeredSettings, defaults: Sampling) -> Submission:
    """The line's own settings beat the flags."""
    own = {key: _checked(key, value) for key, value in fields.items() if key not in _OWN_KEYS}
    settings, messages = LayeredSettings({**flags.values, **own}), _messages(fields)
    if messages[0].role == "system" and own.get("system"):
        raise ChatuiError("The line has both system and a system message. Remove one of them.")
    if messages[0].role != "system" and settings.system:
        messages = (Message("system", settings.system), *messages)
    return Submission(settings.request(messages), Control(settings.sampling(defaults)))


def _checked(key: str, value: object) -> object:
    if key in LOAD_OPTIONS or key == "model":
        raise ChatuiError(f"{key} is the same for the whole batch. Give it on the command line.")
    if key not in _OPTIONS:
        raise ChatuiError(
            f"There is no field {reprlib.repr(key)}. Did you mean {nearest(key, (*_OWN_KEYS, *_OPTIONS))!r}?"
        )
    return checked_value(key, json.dumps(value) if key == "schema" and isinstance(value, dict) else value)


def _messages(fields: dict[str, Any]) -> tuple[Message, ...]:
    if ("prompt" in fields) == ("messages" in fields):
        raise ChatuiError("The line must have either prompt or messages.")
    messages: tuple[Message, ...]
    if "prompt" in fields:
        expect("prompt", fields["prompt"], str, "text")
        messages = (Message("user", fields["prompt"]),) if fields["prompt"] else ()
    else:
        messages = Request(messages=fields["messages"]).messages
    if not messages:
        raise ChatuiError("The line has nothing to answer. Fill in its prompt or its messages.")
    for message in messages:  # A JSON escape can spell half a character.
        PromptText().validated("A message", message.content + message.reasoning)
    return messages
