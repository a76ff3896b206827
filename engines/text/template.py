"""Chat templates: the model's own, a built-in one, or the user's file."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import jinja2

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object, read_text
from chatui.engines.core.messages import Message
from chatui.engines.core.options import TEMPLATES
from chatui.engines.core.paths import user_path
from chatui.engines.core.progress import Monitor
from chatui.engines.core.tools import CALL_ID_LENGTH, Tool, ToolCall
from chatui.engines.text.clock import Clock
from chatui.engines.text.output_formats import COMMON, OutputFormat, detect_format
from chatui.engines.text.sandbox import LimitExceeded, compile_template, render_template
from chatui.engines.text.special_tokens import TEMPLATE_MARKERS
from chatui.engines.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from chatui.engines.text.tools.history import ToolSupport

_BUILT_IN_FOLDER = Path(__file__).parents[2] / "assets" / "templates"
# Where a model folder may keep its chat template. The first that holds one counts.
TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PROBE = (Message("user", "question"), Message("assistant", "answer", "thought"), Message("user", "question"))
_PROBE_TOKENS = {"bos_token": "", "eos_token": ""}
_ADVICE = f"Choose another with --template: {', '.join(TEMPLATES)} or a file."


class TemplateRefused(ChatuiError):
    """The template does not take these messages; it may take them in another shape."""


class _WatchedMessage(dict[str, Any]):
    """Notes the keys that a template asks for."""

    def __init__(self, message: Message, asked: set[object]) -> None:
        super().__init__(_as_variable(message))
        self._asked = asked

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return super().get(key, default)


class ChatTemplate:
    def __init__(
        self, source: str, name: str, *, built_in: bool = False, system: str = "", stops: tuple[str, ...] = ()
    ) -> None:
        """`system` is the system prompt of chats that have none. `stops` end a reply, as the end tokens do."""
        self.source: Final = source
        self.name: Final = name
        self.built_in: Final = built_in
        self.system: Final = system
        self.stops: Final = stops
        try:
            self._compiled = compile_template(source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ChatuiError(f"The chat template {name} is not valid Jinja: {error}. {_ADVICE}") from error

    def with_defaults(self, system: str, stops: tuple[str, ...]) -> "ChatTemplate":
        if system == self.system and stops == self.stops:
            return self
        return ChatTemplate(self.source, self.name, built_in=self.built_in, system=system, stops=stops)

    @property
    def is_plain(self) -> bool:
        return self.built_in and self.name == "plain"

    @property
    def can_switch_thinking(self) -> bool:
        return self.output_format.thinking_variable in self.source

    @property
    def takes_reasoning_effort(self) -> bool:
        return "reasoning_effort" in self.source

    @cached_property
    def output_format(self) -> OutputFormat:
        """Some templates put their markers together as they run, so what one renders counts too."""
        if (found := detect_format(self.source)) is COMMON:
            with suppress(ChatuiError):
                return detect_format(self._run(_as_variables(_PROBE[:2]), _PROBE_TOKENS, Clock()))
        return found

    @cached_property
    def takes_reasoning_inline(self) -> bool:
        """Whether it looks for a reply's reasoning in the content, rather than in a field. Ours take none at all."""
        asked: set[object] = set()
        for length in (2, 3):  # Some templates read the field only in the last turn.
            with suppress(ChatuiError):
                watched = [_WatchedMessage(message, asked) for message in _PROBE[:length]]
                self._run(watched, {**_PROBE_TOKENS, "enable_thinking": True}, Clock())
        return not self.built_in and asked.isdisjoint(_REASONING_KEYS)

    @cached_property
    def tool_support(self) -> "ToolSupport":
        """Found by trying it."""
        from chatui.engines.text.tools.formats import HERMES, detect_tool_format  # A chat without tools needs neither.
        from chatui.engines.text.tools.history import ToolSupport

        tool = Tool("probe_tool", "Its purpose.", {"properties": {"key": {"type": "string", "description": "A key."}}})
        call = ToolCall(tool.name, {"key": "probe argument"})
        result = Message("tool", "probe result", tool_call_id=call.id)

        def rendered(*messages: Message) -> str:
            with suppress(TemplateRefused):
                return self.render([_PROBE[0], *messages], _PROBE_TOKENS, tools=[tool])
            return ""

        listed, used = rendered(), rendered(Message("assistant", "", tool_calls=(call,)), result)
        tool_format = detect_tool_format(self.source + listed + used)
        if self.built_in or not tool_format or tool.name not in listed:
            return ToolSupport()
        before, writes_calls, _ = used.rpartition(_PROBE[0].content)[2].partition(call.arguments["key"])
        if writes_calls and not (tool_format.is_bare or any(opening in before for opening in tool_format.openings)):
            return ToolSupport()
        # SmolLM3's leaves the tags of both to the caller. Without them, its model takes a result for the user's words.
        lacks_tags = tool_format is HERMES and not writes_calls
        return ToolSupport(tool_format, True, bool(writes_calls), result.content in used and not lacks_tags)

    def render(
        self,
        messages: Sequence[Message],
        named_tokens: Mapping[str, str],
        thinking: bool | None = None,
        clock: Clock | None = None,
        reasoning_effort: str = "auto",
        tools: Sequence[Tool] = (),
    ) -> str:
        settings: dict[str, object] = dict(named_tokens)
        if tools and "xml_tools" in self.source:  # SmolLM3's.
            settings["xml_tools"] = [tool.declaration for tool in tools]
        elif tools:
            settings["tools"] = [{"type": "function", "function": tool.declaration} for tool in tools]
        if thinking is not None:
            settings[self.output_format.thinking_variable] = thinking
        if reasoning_effort != "auto":
            settings["reasoning_effort"] = reasoning_effort

        def run(shape: Sequence[Message]) -> str:
            return self._run(_as_variables(shape), settings, clock or Clock())

        lacks_system = bool(messages) and messages[0].role != "system"
        if self.system and lacks_system and not self.is_plain:
            with suppress(TemplateRefused):
                if self.system in (text := run([Message("system", self.system), *messages])):
                    return text
            # The template has no system role, so the prompt goes into the first message.
            messages = [replace(messages[0], content=f"{self.system}\n\n{messages[0].content}"), *messages[1:]]
        return run(messages)

    def _run(self, messages: Sequence[dict[str, Any]], settings: Mapping[str, object], clock: Clock) -> str:
        variables = {
            "tools": None,
            **settings,
            "messages": messages,
            "documents": None,
            "add_generation_prompt": True,
            "strftime_now": clock.strftime,
        }
        given = sum(len(str(part)) for entries in (*messages, settings) for part in entries.values())
        try:
            return render_template(self._compiled, variables, given)
        except LimitExceeded as error:
            raise ChatuiError(f"The chat template {self.name} was stopped: {error}. {_ADVICE}") from error
        except Exception as error:  # A template can make any operation fail.
            raise TemplateRefused(f"The chat template {self.name} failed: {error}. {_ADVICE}") from error


def _as_variables(messages: Sequence[Message]) -> list[dict[str, Any]]:
    names = {call.id: call.name for message in messages for call in message.tool_calls}
    return [_as_variable(message, names.get(message.tool_call_id, "")) for message in messages]


def _as_variable(message: Message, tool_name: str = "") -> dict[str, Any]:
    variable: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        variable |= dict.fromkeys(_REASONING_KEYS, message.reasoning)
    if message.pictures:
        variable["content"] = [
            *({"type": "image"} for _ in message.pictures),
            {"type": "text", "text": message.content},
        ]
    if message.tool_calls:
        variable["tool_calls"] = [
            {"id": _plain_id(call.id), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    if message.role == "tool":
        variable |= {"tool_call_id": _plain_id(message.tool_call_id), "name": tool_name}
    return variable


def _plain_id(call_id: str) -> str:
    """Whatever made the id, every template takes this."""
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:CALL_ID_LENGTH]


def named_template(name: str) -> ChatTemplate:
    """A built-in template, or the one in a Jinja file or a tokenizer_config.json."""
    if (built_in := name.strip().lower()) in TEMPLATES:
        source = read_text(_BUILT_IN_FOLDER / f"{built_in}.jinja")
        return ChatTemplate(source, built_in, built_in=True)
    path = user_path(name)
    if not path.is_file():
        raise ChatuiError(f"There is no template named {name}, and no such file. {_ADVICE}")
    text = _read_source(path)
    if text is None:
        raise ChatuiError(f"{path} holds no chat template. {_ADVICE}")
    return ChatTemplate(text, f"in {path}")


def template_in_folder(folder: Path) -> tuple[str, Path] | None:
    """The Jinja source of a folder's chat template, and the file that holds it."""
    for name in TEMPLATE_FILES:
        path = folder / name
        if path.exists() and (source := _read_source(path)):
            return source, path
    return None


def fallback_template(tokenizer: Tokenizer, monitor: Monitor, family_template: str | None = None) -> ChatTemplate:
    """The best built-in template for a model that has none. The user is told which."""
    controls = tokenizer.controls
    marked = [name for name, markers in TEMPLATE_MARKERS.items() if all(marker in controls for marker in markers)]
    if marked:
        name = family_template if family_template in marked else marked[0]
        monitor.notice(f"This model has no chat template. Using {name}, whose markers are in its vocabulary.")
        return named_template(name)
    if family_template:
        monitor.notice(f"This file has no chat template. Using {family_template}, as is usual in its family. {_ADVICE}")
        return named_template(family_template)
    monitor.notice("This model has no chat template, so it continues your text instead of answering it.")
    return named_template("plain")


def _read_source(path: Path) -> str | None:
    source = read_json_object(path).get("chat_template") if path.suffix.lower() == ".json" else read_text(path)
    if isinstance(source, list):
        source = {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
    if isinstance(source, dict):
        source = source.get("default")
    return source if isinstance(source, str) and source.strip() else None
