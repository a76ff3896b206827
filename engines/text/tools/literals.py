"""Syntaxes whose arguments are nearly JSON: Python's calls, and Gemma 4's. Both are parsed by making them JSON."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from chatui.engines.core.tools import NAME, Tool, ToolCall
from chatui.engines.text.lark import Lark, either, literal
from chatui.engines.text.tools.parameters import alternatives, parameters_of, part_of
from chatui.engines.text.tools.syntax import JsonObject, Parsed, from_json, matched, to_json

_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}
_SINGLE_QUOTED = r"'(?:[^'\\]|\\.)*'"
_PYTHON_PART = re.compile(
    rf"""(?P<json>"(?:[^"\\]|\\.)*")|(?P<text>{_SINGLE_QUOTED})|(?P<word>[\w.-]+)\s*(?P<sign>[(=])?|\)""", re.DOTALL
)
_QUOTE = '<|"|>'
_GEMMA_PART = re.compile(r'<\|"\|>(?P<text>.*?)<\|"\|>|(?P<word>[^{}\[\],:<]+)(?P<sign>:)?', re.DOTALL)
_MOST_DEPTH = 4


class Python:
    """`[F(k="v")]`"""

    def parse(self, body: str, tools: Mapping[str, Tool]) -> Parsed:
        return JsonObject().parse(_PYTHON_PART.sub(_python_as_json, body), tools)

    def write(self, call: ToolCall) -> str:
        def written(value: object) -> str:
            return to_json(value) if isinstance(value, str | list | dict) else repr(value)

        return f"{call.name}({', '.join(f'{key}={written(value)}' for key, value in call.arguments.items())})"

    def grammar(self, lark: Lark, tool: Tool) -> str:
        arguments = [
            (f"{literal(f'{name}=')} {self._value(lark, schema)}", is_required)
            for name, schema, is_required in parameters_of(tool.parameters)
        ]
        return f'{literal(f"{tool.name}(")} {lark.in_order(arguments, ", ")} ")"'

    def _value(self, lark: Lark, schema: dict[str, Any]) -> str:
        spellings = {"boolean": '"True" | "False"', "null": '"None"', "string": lark.regex(_SINGLE_QUOTED)}
        is_plain = not schema.keys() & {"pattern", "format", "minLength", "maxLength"}
        kinds = {str(one.get("type")) for one in alternatives(schema) if "const" not in one and is_plain}
        return either([lark.json(schema, lenient=True), *(spellings[kind] for kind in spellings if kind in kinds)])


def _python_as_json(part: re.Match[str]) -> str:
    if part["text"]:
        try:
            return to_json(ast.literal_eval(part["text"].replace("\n", "\\n")))
        except SyntaxError as error:
            raise ValueError(error.msg) from None
    if part["sign"] == "(":
        return f'{{"name": "{part["word"]}", "arguments": {{'
    if part["sign"]:
        return f'"{part["word"]}": '
    return "}}" if part[0] == ")" else _JSON_WORDS.get(part["word"], part[0])


class Gemma:
    """`call:F{k:<|"|>v<|"|>}`, with the keys sorted."""

    def parse(self, body: str, tools: Mapping[str, Tool]) -> Parsed:
        name, arguments = matched(rf"call:({NAME.pattern})(\{{.*)", body).groups()
        return [(name, from_json(_GEMMA_PART.sub(_gemma_as_json, arguments)))]

    def write(self, call: ToolCall) -> str:
        return f"call:{call.name}{_as_gemma(call.arguments)}"

    def grammar(self, lark: Lark, tool: Tool) -> str:
        return f"{literal(f'call:{tool.name}')} {self._object(lark, tool.parameters, 0)}"

    def _object(self, lark: Lark, schema: Mapping[str, Any], depth: int) -> str:
        members = [
            (f"{literal(f'{name}:')} {self._value(lark, part, depth + 1)}", is_required)
            for name, part, is_required in sorted(parameters_of(schema), key=lambda one: one.name.lower())
        ]
        return f'"{{" {lark.in_order(members, ",")} "}}"'

    def _value(self, lark: Lark, schema: dict[str, Any], depth: int) -> str:
        return lark.rule(either(self._of_one_type(lark, one, depth) for one in alternatives(schema)))

    def _of_one_type(self, lark: Lark, schema: dict[str, Any], depth: int) -> str:
        kind = schema.get("type") if depth <= _MOST_DEPTH else None
        if "const" in schema:
            return lark.markup(_as_gemma(schema["const"]))
        if kind in ("integer", "number", "boolean", "null"):
            return lark.json(schema, lenient=True)
        if kind == "object" and schema.get("properties"):
            return self._object(lark, schema, depth)
        if kind == "array":
            item = self._value(lark, part_of(schema, schema.get("items")), depth + 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        text = f"{lark.markup(_QUOTE)} {lark.text_until(_QUOTE)}"
        if kind == "string":
            return text
        scalar = lark.json({"type": ["number", "boolean", "null"]})
        value, member = lark.next_rule, rf"/[\w-]+:/ {lark.next_rule}"
        return lark.rule(
            f'{text} | {scalar} | "[" ({value} ("," {value})*)? "]" | "{{" ({member} ("," {member})*)? "}}"'
        )


def _gemma_as_json(part: re.Match[str]) -> str:
    if part["text"] is not None:
        return to_json(part["text"])
    word = part["word"].strip()
    return f"{to_json(word)}:" if part["sign"] else _JSON_WORDS.get(word, word)


def _as_gemma(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_as_gemma(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_gemma, value)) + "]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else to_json(value)
