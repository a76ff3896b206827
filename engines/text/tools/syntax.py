"""How the body of a call is written. This has the protocol, and the syntaxes whose arguments are one JSON object."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from chatui.engines.core.tools import CALL_ID_LENGTH, NAME, Tool, ToolCall
from chatui.engines.text.lark import Lark, literal
from chatui.engines.text.tools.parameters import closed

Parsed = list[tuple[Any, Any]]
"""The name and the arguments of each call, unchecked."""
_CALL_ID = f"/[A-Za-z0-9]{{{CALL_ID_LENGTH}}}/"


class Syntax(Protocol):
    def parse(self, body: str, tools: Mapping[str, Tool]) -> Parsed:
        """Raises `ValueError` unless `body` is complete."""

    def write(self, call: ToolCall) -> str: ...

    def grammar(self, lark: Lark, tool: Tool) -> str:
        """Of one call."""


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def from_json(text: str) -> Any:
    return json.loads(text, strict=False)


def matched(pattern: str, text: str) -> re.Match[str]:
    if not (found := re.fullmatch(pattern, text.strip(), re.DOTALL)):
        raise ValueError("it is not a whole call")
    return found


def _arguments(lark: Lark, tool: Tool) -> str:
    return lark.json(closed(tool.parameters), lenient=True)


@dataclass(frozen=True)
class JsonObject:
    """`{"name": "F", "arguments": {"k": "v"}}`, or a list of those."""

    key: str = "arguments"
    has_id: bool = False

    def parse(self, body: str, tools: Mapping[str, Tool]) -> Parsed:
        document = from_json(body)
        entries = document if isinstance(document, list) else [document]
        if not all(isinstance(entry, dict) for entry in entries):
            raise ValueError("a call is a JSON object")
        calls = [(entry.get("name"), entry.get("arguments", entry.get("parameters", {}))) for entry in entries]
        return [(name, from_json(given) if isinstance(given, str) else given) for name, given in calls]

    def write(self, call: ToolCall) -> str:
        return to_json({"name": call.name, self.key: call.arguments})

    def grammar(self, lark: Lark, tool: Tool) -> str:
        start, quote = literal(f'{{"name": "{tool.name}", "{self.key}": '), literal('"')
        id_key = literal(', "id": "')
        call_id = f"({id_key} {_CALL_ID} {quote})?" if self.has_id else ""
        return f"{start} {_arguments(lark, tool)} {call_id} {literal('}')}"


@dataclass(frozen=True)
class Mistral:
    """`F[CALL_ID]id[ARGS]{"k": "v"}`"""

    has_id: bool

    def parse(self, body: str, tools: Mapping[str, Tool]) -> Parsed:
        found = matched(rf"({NAME.pattern})(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", body)
        return [(found[1], from_json(found[2]))]

    def write(self, call: ToolCall) -> str:
        return f"{call.name}[ARGS]{to_json(call.arguments)}"

    def grammar(self, lark: Lark, tool: Tool) -> str:
        call_id = f"({lark.markup('[CALL_ID]')} {_CALL_ID})?" if self.has_id else ""
        return f"{literal(tool.name)} {call_id} {lark.markup('[ARGS]')} {_arguments(lark, tool)}"


class Harmony:
    """`F<|channel|>commentary json<|message|>{"k": "v"}`. The channel may have come before the name."""

    def parse(self, body: str, tools: Mapping[str, Tool]) -> Parsed:
        found = matched(rf"({NAME.pattern}).*?<\|message\|>(.*)", body)
        return [(found[1], from_json(found[2]))]

    def write(self, call: ToolCall) -> str:
        return f"{call.name}<|channel|>commentary json<|message|>{to_json(call.arguments)}"

    def grammar(self, lark: Lark, tool: Tool) -> str:
        channel, constrain = lark.markup("<|channel|>commentary"), lark.markup("<|constrain|>json")
        header = f'{channel}? (" json" | " "? {constrain})? {lark.markup("<|message|>")}'
        return f"{literal(tool.name)} {header} {_arguments(lark, tool)}"
