"""Tools, calls and results in a prompt: in the template's own way where it has one, and otherwise as text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from chatui.engines.core.messages import Message
from chatui.engines.core.tools import Tool, ToolCall
from chatui.engines.text.tools.formats import HERMES, ToolFormat
from chatui.engines.text.tools.syntax import to_json

NO_TOOL_FORMAT = (
    "This model's template has no tool calls that chatui knows, so the system prompt describes the tools. "
    "The model may not follow that."
)
_INSTRUCTION = """You can call these tools:
<tools>
{tools}
</tools>

When a tool would help, call it in this form, and wait for its result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


class ToolSupport(NamedTuple):
    """What a template does by itself."""

    format: ToolFormat = HERMES
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False


def adapted(messages: Sequence[Message], tools: Sequence[Tool], support: ToolSupport) -> list[Message]:
    """With all that the template would drop written into their content."""
    result: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result and not support.writes_results:
            result.append(
                Message("user", "\n".join(f"<tool_response>\n{one.content}\n</tool_response>" for one in run))
            )
        else:
            result += run if support.writes_calls else (_with_calls_as_text(one, support.format) for one in run)
    if tools and not support.lists_tools:
        instruction = _INSTRUCTION.format(tools="\n".join(to_json(tool.declaration) for tool in tools))
        system = [result.pop(0).content] if result and result[0].role == "system" else []
        result.insert(0, Message("system", "\n\n".join([*system, instruction])))
    return result


def _with_calls_as_text(message: Message, tool_format: ToolFormat) -> Message:
    if not message.tool_calls:
        return message
    parts = filter(None, [message.content, tool_format.write(message.tool_calls)])
    return replace(message, content="\n".join(parts), tool_calls=())


def masked_tool(tool: Tool, mask: Callable[[str], str]) -> Tool:
    return Tool(tool.name, mask(tool.description), _masked(tool.parameters, mask))


def masked_call(call: ToolCall, mask: Callable[[str], str]) -> ToolCall:
    return ToolCall(mask(call.name), _masked(call.arguments, mask), call.id)


def _masked(value: Any, mask: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {mask(key): _masked(part, mask) for key, part in value.items()}
    if isinstance(value, list):
        return [_masked(part, mask) for part in value]
    return mask(value) if isinstance(value, str) else value
