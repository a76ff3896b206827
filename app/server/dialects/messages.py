"""Anthropic's /v1/messages."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from chatui.app.config import LayeredSettings
from chatui.app.server.api_request import (
    ApiRequest,
    PictureReader,
    chat_prompt,
    effort_fields,
    message_with,
    stop_strings,
    tool_fields,
)
from chatui.app.server.dialects.dialect import CommonFields, Dialect, Json, event, json_text, parsed
from chatui.app.server.dialects.openai_choices import OutputFormat
from chatui.app.server.errors import ApiError, invalid
from chatui.app.server.exchange import Choice, Piece
from chatui.engines.core.events import Text
from chatui.engines.core.messages import Message
from chatui.engines.core.pictures import Picture
from chatui.engines.core.tools import Tool, ToolCall

# Claude Code begins its system prompt with this block, which differs in each request and would cost the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}


class _Source(Struct):
    type: str
    data: str = ""


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    source: _Source | None = None
    id: str = ""
    name: str = ""
    input: Json | None = None
    tool_use_id: str = ""
    content: "str | list[_Block] | None" = None
    is_error: bool | None = None


class _Message(Struct):
    role: str
    content: str | list[_Block]


class _Tool(Struct):
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None


class _ToolChoice(Struct):
    type: str = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str
    budget_tokens: int | None = None


class _OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: str | None = None


class _Fields(CommonFields, kw_only=True):
    messages: list[_Message]
    system: str | list[_Block] | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: OutputFormat | None = None


class Messages(Dialect):
    def read(self, content: Json, defaults: LayeredSettings) -> ApiRequest:
        fields = parsed(content, _Fields)
        self._blocks, self._open = 0, ""
        pictures, given = PictureReader(), [_Message("system", fields.system or ""), *fields.messages]
        messages = [message for one in given for message in _messages(one, pictures)]
        prefill = messages.pop().content if messages[-1].role == "assistant" and not messages[-1].tool_calls else ""
        # One without a schema is a tool that Anthropic's own servers run.
        functions = [one for one in fields.tools or () if one.input_schema is not None]
        tools = [Tool(one.name, one.description or "", one.input_schema or {}) for one in functions]
        choice, output = fields.tool_choice or _ToolChoice(), fields.output_config or _OutputConfig()
        settings = tool_fields(tools, "required" if choice.type in ("any", "tool") else choice.type, choice.name)
        settings |= effort_fields(output.effort)
        # In this API a model thinks only when it is asked to.
        thinks = fields.thinking.type != "disabled" if fields.thinking else defaults.values.get("thinking", False)
        settings |= {"thinking": thinks and not prefill, "ignore_eos": fields.ignore_eos}
        settings["stop"] = stop_strings(fields.stop_sequences)
        if output_format := output.format or fields.output_format:
            settings["schema"] = output_format.required_schema()
        is_any_skipped = len(tools) < len(fields.tools or ())
        return ApiRequest(
            model=fields.model or "",
            prompts=[chat_prompt(defaults, messages, **settings)],
            sampling=fields.sampling(fields.max_tokens),
            stream=bool(fields.stream),
            prefill=prefill,
            thinking_budget=fields.thinking.budget_tokens if fields.thinking else None,
            single_call=bool(choice.disable_parallel_tool_use),
            notices=["A client's tools without an input_schema are not offered to the model."]
            if is_any_skipped
            else [],
        )

    def whole(self) -> Json:
        (choice,) = self.exchange.choices
        blocks = [_text_block("thinking", choice.reasoning)] if choice.reasoning else []
        if choice.text or not (blocks or choice.calls):
            blocks.append(_text_block("text", choice.text))
        return self._message([*blocks, *map(_call_block, choice.calls)]) | self._stop()

    def begin(self) -> Iterable[bytes]:
        yield _event("message_start", message=self._message([]) | {"usage": self._usage() | {"output_tokens": 0}})

    def stream(self, choice: Choice, piece: Piece) -> Iterable[bytes]:
        if isinstance(piece, Text):
            kind = "thinking" if piece.is_reasoning else "text"
            if self._open != kind:
                yield from self._start_block(_text_block(kind, ""))
            yield self._delta({"type": f"{kind}_delta", kind: piece.text})
        elif isinstance(piece, ToolCall):
            yield from self._start_block(_call_block(piece) | {"input": {}})
            yield self._delta({"type": "input_json_delta", "partial_json": json_text(piece.arguments)})
            yield from self._stop_block()

    def keep_alive(self) -> bytes:
        return _event("ping")

    def end(self) -> Iterable[bytes]:
        if not self._blocks:
            yield from self._start_block(_text_block("text", ""))
        yield from self._stop_block()
        yield _event("message_delta", delta=self._stop(), usage=self._usage())
        yield _event("message_stop")

    def fail(self, error: ApiError) -> bytes:
        return event(error.for_anthropic(), named=True)

    def _start_block(self, block: Json) -> Iterator[bytes]:
        yield from self._stop_block()
        self._blocks, self._open = self._blocks + 1, block["type"]
        yield _event("content_block_start", index=self._blocks - 1, content_block=block)

    def _delta(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=self._blocks - 1, delta=delta)

    def _stop_block(self) -> Iterator[bytes]:
        if self._open == "thinking":
            yield self._delta({"type": "signature_delta", "signature": ""})
        if self._open:
            yield _event("content_block_stop", index=self._blocks - 1)
        self._open = ""

    def _message(self, blocks: list[Json]) -> Json:
        head = {"id": f"msg_{self.exchange.id}", "type": "message", "role": "assistant"}
        rest = {"content": blocks, "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return head | {"model": self.exchange.model_name, **rest}

    def _stop(self) -> Json:
        (choice,) = self.exchange.choices
        if choice.reply and choice.ending == "stop" and choice.reply.stop_string in choice.request.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.reply.stop_string}
        return {"stop_reason": _STOP_REASONS[choice.ending], "stop_sequence": None}

    def _usage(self) -> Json:
        exchange = self.exchange
        return {
            "input_tokens": exchange.prompt_tokens - exchange.cached_tokens,
            "cache_read_input_tokens": exchange.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": exchange.output_tokens,
        }


def _event(name: str, **content: object) -> bytes:
    return event({"type": name, **content}, named=True)


def _text_block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _call_block(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _blocks(content: str | list[_Block] | None) -> list[_Block]:
    return content if isinstance(content, list) else [_Block("text", content or "")]


def _messages(given: _Message, pictures: PictureReader) -> list[Message]:
    """The results of tools come first, each as a message of its own."""

    def part(block: _Block) -> str | Picture:
        source = block.source or _Source("")
        if block.type == "text":
            return block.text
        if block.type == "image":
            return pictures.from_base64(source.data) if source.type == "base64" else pictures.from_url(None)
        if block.type == "document" and source.type == "text":
            return source.data
        raise invalid(f"Content of the type {block.type:.40} is not supported. Send text, or a picture as Base64.")

    results: list[Message] = []
    parts: list[str | Picture] = []
    calls, reasoning = [], ""
    for block in _blocks(given.content):
        if block.type == "tool_result":
            content = [*(["Error:"] if block.is_error else []), *map(part, _blocks(block.content))]
            results += message_with("tool", content, tool_call_id=block.tool_use_id)
        elif block.type == "tool_use":
            calls.append(ToolCall(block.name, block.input or {}, block.id))
        elif block.type in ("thinking", "redacted_thinking"):
            reasoning += block.thinking
        elif not (given.role == "system" and block.text.startswith(_BILLING_HEADER)):
            parts.append(part(block))
    own = message_with(given.role, parts, reasoning=reasoning, tool_calls=calls) if parts or not results else []
    return [*sorted(results, key=lambda message: message.role != "tool"), *own]
