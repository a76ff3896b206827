"""Tools that a model may call, and its calls."""

import json
import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.validation import expect

NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
CALL_ID_LENGTH = 9  # Mistral's templates take no other.


def json_object(subject: str, value: object) -> dict[str, Any]:
    """A copy that holds nothing but JSON."""
    expect(subject, value, Mapping, "a JSON object")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ChatuiError(f"{subject} is not JSON: {error}.") from None
    return copy


@dataclass(frozen=True)
class Tool:
    """`parameters` is the JSON Schema of its arguments."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and NAME.fullmatch(self.name)):
            raise ChatuiError(f"A tool's name is letters, digits, _, . and -, not {reprlib.repr(self.name)}.")
        expect("A tool's description", self.description, str, "text")
        schema = {"type": "object", "properties": {}} | json_object(f"The schema of {self.name}", self.parameters)
        expect(f"The properties of {self.name}", schema["properties"], dict, "a JSON object")
        object.__setattr__(self, "parameters", schema)

    @property
    def declaration(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


@dataclass(frozen=True)
class ToolCall:
    """As an event, it comes when the call is complete. Its result names `id` as `tool_call_id`."""

    name: str
    arguments: Mapping[str, Any] = field(hash=False)
    id: str = field(default_factory=lambda: os.urandom(CALL_ID_LENGTH).hex()[:CALL_ID_LENGTH], compare=False)

    def __post_init__(self) -> None:
        expect("A call's name", self.name, str, "text")
        expect("A call's id", self.id, str, "text")
        object.__setattr__(self, "arguments", json_object("A call's arguments", self.arguments))


def as_tool(given: Any) -> Tool:
    """Takes OpenAI's dicts too."""
    if isinstance(given, Tool):
        return given
    entries = _function_of("A tool", given)
    return Tool(entries.get("name", ""), entries.get("description") or "", entries.get("parameters") or {})


def as_tool_call(given: Any) -> ToolCall:
    """Takes OpenAI's dicts too, whose arguments are JSON text."""
    if isinstance(given, ToolCall):
        return given
    entries = _function_of("A tool call", given)
    name, arguments = entries.get("name", ""), entries.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise ChatuiError(f"The arguments of a call of {name} are not JSON: {reprlib.repr(arguments)}.") from None
    return ToolCall(name, arguments, given["id"]) if given.get("id") else ToolCall(name, arguments)


def _function_of(subject: str, given: Any) -> Mapping[str, Any]:
    expect(subject, given, Mapping, "a dict with its name")
    entries: Mapping[str, Any] = given.get("function", given)
    expect(f"{subject}'s function", entries, Mapping, "a dict with its name")
    return entries
