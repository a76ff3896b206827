"""Syntaxes with tags around each argument. Text stands there unquoted, so only the schema tells `1` from `"1"`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from chatui.engines.core.tools import NAME, Tool, ToolCall
from chatui.engines.text.lark import SPACE, Lark, either, literal
from chatui.engines.text.tools.parameters import Parameter, alternatives, parameters_of
from chatui.engines.text.tools.syntax import Parsed, from_json, matched, to_json

_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class Tagged:
    """Each pair stands around a part. In parsing, their line breaks are optional."""

    name: tuple[str, str]
    key: tuple[str, str]
    value: tuple[str, str]
    end: str = ""

    def parse(self, body: str, tools: Mapping[str, Tool]) -> Parsed:
        before_name, after_name, before_key, after_key, before_value, after_value, end = (
            re.escape(tag.strip()) for tag in (*self.name, *self.key, *self.value, self.end)
        )
        name, rest = matched(rf"{before_name}({NAME.pattern}){after_name}(.*){end}", body).groups()
        padding = r"\n?" if self.value[0].endswith("\n") else ""
        gap = r"\s*" if before_value else ""
        argument = re.compile(
            rf"\s*{before_key}([^<>]*){after_key}{gap}{before_value}{padding}(.*?){padding}{after_value}"
            rf"(?=\s*{before_key}|\s*\Z)",
            re.DOTALL,
        )
        schemas = {one.name: one.schema for one in parameters_of(tools[name].parameters)} if name in tools else {}
        arguments = {}
        while found := argument.match(rest):
            arguments[found[1]], rest = _typed(found[2], schemas.get(found[1], {})), rest[found.end() :]
        if rest.strip():
            raise ValueError("an argument is not closed")
        return [(name, arguments)]

    def write(self, call: ToolCall) -> str:
        texts = {key: value if isinstance(value, str) else to_json(value) for key, value in call.arguments.items()}
        arguments = (f"{key.join(self.key)}{text.join(self.value)}\n" for key, text in texts.items())
        return f"{call.name.join(self.name)}{''.join(arguments)}{self.end}"

    def grammar(self, lark: Lark, tool: Tool) -> str:
        arguments = " ".join(self._argument(lark, parameter) for parameter in parameters_of(tool.parameters))
        return f"{lark.markup(tool.name.join(self.name).strip())} {arguments} {self._last(lark)}"

    def _last(self, lark: Lark) -> str:
        return f"{SPACE} {lark.markup(self.end)}" if self.end else ""

    def _argument(self, lark: Lark, parameter: Parameter) -> str:
        opening, closing = self.value
        values = []
        for schema in alternatives(parameter.schema):
            if schema.get("type") != "string" and ("type" in schema or "const" in schema):
                words = ' | "True" | "False"' if schema.get("type") == "boolean" else ""
                values.append(f"({lark.json(schema, lenient=True)}{words}) {lark.markup(closing)}")
            elif "const" in schema:
                values.append(f"{literal(schema['const'])} {lark.markup(closing)}")
            else:
                values = [lark.text_until(closing.strip())]
                break
        gap = SPACE if opening.strip() else ""
        start = f"{SPACE} {lark.markup(parameter.name.join(self.key).strip())} {gap} {lark.markup(opening)}"
        return f"({start} {either(values)}){'' if parameter.is_required else '?'}"


def _typed(text: str, schema: dict[str, Any]) -> Any:
    kinds = {str(one.get("type", "any")) for one in alternatives(schema)}
    with suppress(ValueError):
        value = _PYTHON_WORDS[text] if text in _PYTHON_WORDS else from_json(text)
        kind = _JSON_TYPES.get(type(value))
        if "string" not in kinds or kind in kinds or (kind == "integer" and "number" in kinds):
            return value
    return text


QWEN_CODER = Tagged(("<function=", ">\n"), ("<parameter=", ">"), ("\n", "\n</parameter>"), "</function>")
GLM = Tagged(("", "\n"), ("<arg_key>", "</arg_key>\n"), ("<arg_value>", "</arg_value>"))
