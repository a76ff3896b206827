"""A plain list of messages, in OpenAI's form or in ShareGPT's. It has no ids, so its text stands for them."""

from typing import Any

import msgspec
from msgspec import Struct

from chatui.app.importing.builder import ChatBuilder, Part, Reasoning, Result, Text, call, digest, picture
from chatui.app.store.chat import Chat
from chatui.app.store.records import Call, ChatMessage
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.tools import as_tool_call

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "model", "gpt", "chatgpt", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
    "function_call": "call",
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


class _Picture(Struct):
    url: str


class _Part(Struct):
    type: str = "text"
    text: str = ""
    image_url: _Picture | str | None = None


class _Message(Struct):
    role: str
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


class _Chat(Struct):
    title: str | None = None
    system: str | None = None


def plain_keys(entry: dict[str, Any]) -> dict[str, Any]:
    return {_SHAREGPT_KEYS.get(key.strip().lower(), key.strip().lower()): value for key, value in entry.items()}


def read(items: list[Any], around: dict[str, Any] | None = None) -> Chat:
    """`around` is the object that holds the list."""
    messages = msgspec.convert([plain_keys(item) if isinstance(item, dict) else item for item in items], list[_Message])
    about = msgspec.convert({key: text for key, text in (around or {}).items() if isinstance(text, str)}, _Chat)
    builder = ChatBuilder(("messages", about.system, messages), about.title)
    builder.add_system(about.system)
    last: str | None = None
    for number, message in enumerate(messages, 1):
        role, content = _ROLES.get(message.role.strip().lower()), message.content
        parts = content if isinstance(content, list) else [_Part(text=content or "")]
        text = "\n".join(part.text for part in parts if part.text)
        if content is None and role in ("system", "user"):
            raise ChatuiError(f"message {number} has no content")
        if role == "system":
            builder.add_system(text)
        elif role == "user":
            urls = [part.image_url for part in parts if part.image_url]
            files = [picture(url if isinstance(url, str) else url.url) for url in urls]
            last = builder.add_prompt(number, last, text, None, files)
        elif role == "tool":
            if not builder.add_result(last, Result(text, message.tool_call_id)):
                raise ChatuiError(f"message {number} has the role 'tool', but answers no call of the reply before it")
        elif role:
            reply = _sharegpt_calls(text) if role == "call" else _reply(message, text, number)
            before, last = last, builder.add_reply(number, last, reply)
            if last == before:  # An empty reply still parts two prompts.
                last = builder.chat.add(ChatMessage(id=digest(number), parent=last, role="assistant")).id
        else:
            raise ChatuiError(f"message {number} has the role {message.role!r}, not system, user, assistant or tool")
    return builder.finish(last)


def _reply(message: _Message, text: str, number: int) -> list[Part]:
    try:
        calls = [Call.of(as_tool_call(entry)) for entry in message.tool_calls or ()]
    except ChatuiError as error:
        raise ChatuiError(f"in message {number}: {str(error).rstrip('.')}") from error
    return [Reasoning(message.reasoning_content or message.reasoning or ""), Text(text), *calls]


class _ShareGptCall(Struct):
    name: str
    arguments: Any = None


def _sharegpt_calls(text: str) -> list[Part]:
    found = msgspec.json.decode(text, type=_ShareGptCall | list[_ShareGptCall])
    return [call(None, one.name, one.arguments) for one in (found if isinstance(found, list) else [found])]
