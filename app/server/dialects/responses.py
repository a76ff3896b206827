"""OpenAI's /v1/responses, without stored state."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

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
from chatui.engines.core.tools import ToolCall, as_tool, as_tool_call

_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_STATELESS = "The server stores no responses. Send the whole conversation in input."


class _Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


class _Item(Struct):
    type: str = "message"
    role: str = ""
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[_Part] | None = None


class _NamedTool(Struct):
    name: str


class _TextSettings(Struct):
    format: OutputFormat | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _Fields(CommonFields, kw_only=True):
    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: str | list[str] | None = None
    tools: list[Json] | None = None
    tool_choice: str | _NamedTool | None = None
    parallel_tool_calls: bool | None = None
    text: _TextSettings | None = None
    reasoning: _Reasoning | None = None
    previous_response_id: Any = None
    conversation: Any = None
    background: bool | None = None


class _TextKind(NamedTuple):
    item: Json
    id_prefix: str
    part: Json
    event_fields: Json


_ANSWER = _TextKind(
    {"type": "message", "role": "assistant"},
    "msg",
    {"type": "output_text", "annotations": [], "logprobs": []},
    {"logprobs": []},
)
_REASONING = _TextKind({"type": "reasoning", "summary": []}, "rs", {"type": "reasoning_text"}, {})


class Responses(Dialect):
    def read(self, content: Json, defaults: LayeredSettings) -> ApiRequest:
        fields = self._fields = parsed(content, _Fields)
        self._content, self._numbers = content, itertools.count()
        self._items: list[Json] = []
        self._open: _TextKind | None = None
        if fields.previous_response_id or fields.conversation or fields.background:
            raise invalid(_STATELESS)
        items = [_Item(role="user", content=fields.input)] if isinstance(fields.input, str) else fields.input
        messages = [Message("system", fields.instructions or ""), *_messages(items)]
        # Agents declare tools of their maker's too, and a refusal would end their work.
        self._functions = [tool for tool in fields.tools or () if tool.get("type") == "function"]
        tools, choice = [as_tool(tool) for tool in self._functions], fields.tool_choice or "auto"
        settings = (
            tool_fields(tools, choice) if isinstance(choice, str) else tool_fields(tools, "required", choice.name)
        )
        settings |= effort_fields(fields.reasoning.effort if fields.reasoning else None)
        settings |= {"stop": stop_strings(fields.stop), "ignore_eos": fields.ignore_eos}
        if fields.text and fields.text.format:
            settings["schema"] = fields.text.format.required_schema()
        is_any_skipped = len(tools) < len(fields.tools or ())
        return ApiRequest(
            model=fields.model or "",
            prompts=[chat_prompt(defaults, messages, **settings)],
            sampling=fields.sampling(fields.max_output_tokens),
            stream=bool(fields.stream),
            single_call=fields.parallel_tool_calls is False,
            notices=["A client's tools that are not functions are not offered to the model."] if is_any_skipped else [],
        )

    def whole(self) -> Json:
        (choice,) = self.exchange.choices
        pieces: list[Piece] = [Text(choice.reasoning, is_reasoning=True), Text(choice.text), *choice.calls]
        for piece in pieces:
            list(self.stream(choice, piece))  # It builds the items.
        list(self._close_last())
        return self._final()

    def begin(self) -> Iterable[bytes]:
        yield self._event("created", response=self._response("in_progress"))
        yield self.keep_alive()

    def stream(self, choice: Choice, piece: Piece) -> Iterable[bytes]:
        if isinstance(piece, Text) and piece.text:
            kind = _REASONING if piece.is_reasoning else _ANSWER
            if self._open is not kind:
                yield from self._close_text()
                yield from self._open_text(kind)
            self._items[-1]["content"][0]["text"] += piece.text
            yield self._text_event(kind, "delta", delta=piece.text)
        elif isinstance(piece, ToolCall):
            yield from self._close_text()
            arguments = json_text(piece.arguments)
            yield self._add_item(
                "fc", {"type": "function_call", "call_id": piece.id, "name": piece.name, "arguments": ""}
            )
            self._items[-1]["arguments"] = arguments
            yield self._event("function_call_arguments.delta", **self._place, delta=arguments)
            yield self._event("function_call_arguments.done", **self._place, name=piece.name, arguments=arguments)
            yield self._finish_item("completed")

    def keep_alive(self) -> bytes:
        return self._event("in_progress", response=self._response("in_progress") | {"output": []})

    def end(self) -> Iterable[bytes]:
        yield from self._close_last()
        response = self._final()
        yield self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> bytes:
        response = self._response("failed") | {"error": {"code": error.code, "message": str(error)}}
        return self._event("failed", response=response)

    @property
    def _place(self) -> Json:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}

    @property
    def _is_cut(self) -> bool:
        return self.exchange.choices[0].ending in ("length", "context")

    def _event(self, name: str, /, **content: object) -> bytes:
        return event({"type": f"response.{name}", "sequence_number": next(self._numbers), **content}, named=True)

    def _text_event(self, kind: _TextKind, step: str, **content: object) -> bytes:
        return self._event(
            f"{kind.part['type']}.{step}", **self._place, content_index=0, **kind.event_fields, **content
        )

    def _add_item(self, id_prefix: str, item: Json) -> bytes:
        self._items.append(item | {"id": f"{id_prefix}_{self.exchange.id}{len(self._items)}", "status": "in_progress"})
        return self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _finish_item(self, status: str) -> bytes:
        self._items[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _open_text(self, kind: _TextKind) -> Iterator[bytes]:
        self._open, part = kind, kind.part | {"text": ""}
        yield self._add_item(kind.id_prefix, kind.item | {"content": []})
        self._items[-1]["content"].append(part)
        yield self._event("content_part.added", **self._place, content_index=0, part=part)

    def _close_text(self, status: str = "completed") -> Iterator[bytes]:
        if kind := self._open:
            self._open, (part,) = None, self._items[-1]["content"]
            yield self._text_event(kind, "done", text=part["text"])
            yield self._event("content_part.done", **self._place, content_index=0, part=part)
            yield self._finish_item(status)

    def _close_last(self) -> Iterator[bytes]:
        if not self._items:
            yield from self._open_text(_ANSWER)
        yield from self._close_text("incomplete" if self._is_cut else "completed")

    def _response(self, status: str) -> Json:
        exchange, fields, sent = self.exchange, self._fields, self._content
        return {
            "id": f"resp_{exchange.id}",
            "object": "response",
            "created_at": int(exchange.created),
            "status": status,
            "model": exchange.model_name,
            "output": self._items,
            "store": False,
            "tools": self._functions,
            "tool_choice": sent.get("tool_choice") or "auto",
            "parallel_tool_calls": fields.parallel_tool_calls is not False,
            "text": sent.get("text") or {"format": {"type": "text"}},
            "metadata": sent.get("metadata") or {},
            **{name: sent.get(name) for name in ("instructions", "max_output_tokens", "temperature", "top_p")},
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }

    def _final(self) -> Json:
        exchange = self.exchange
        usage = {
            "input_tokens": exchange.prompt_tokens,
            "input_tokens_details": {"cached_tokens": exchange.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": exchange.output_tokens,
            "output_tokens_details": {"reasoning_tokens": exchange.reasoning_tokens},
            "total_tokens": exchange.prompt_tokens + exchange.output_tokens,
        }
        if self._is_cut:
            return self._response("incomplete") | {
                "usage": usage,
                "incomplete_details": {"reason": "max_output_tokens"},
            }
        return self._response("completed") | {"usage": usage}


def _messages(items: Iterable[_Item]) -> list[Message]:
    """A turn of the model's comes as several items: its reasoning, its text, and each call."""
    pictures = PictureReader()
    messages: list[Message] = []
    for item in items:
        for message in _from_item(item, pictures):
            if message.role == "assistant" and messages and (earlier := messages[-1]).role == "assistant":
                messages[-1] = replace(
                    earlier,
                    content="\n".join(filter(None, (earlier.content, message.content))),
                    reasoning=earlier.reasoning + message.reasoning,
                    tool_calls=earlier.tool_calls + message.tool_calls,
                )
            else:
                messages.append(message)
    return messages


def _from_item(item: _Item, pictures: PictureReader) -> list[Message]:
    def parts(content: str | list[_Part] | None) -> Iterator[str | Picture]:
        for part in content if isinstance(content, list) else [_Part("text", content or "")]:
            if part.type in _TEXT_TYPES:
                yield part.text or part.refusal
            elif part.type == "input_image":
                yield pictures.from_url(part.image_url)
            else:
                raise invalid(f"Content of the type {part.type:.40} is not supported. Send text or input_image.")

    match item.type:
        case "message":
            return message_with(item.role, parts(item.content))
        case "reasoning":
            return [Message("assistant", "", message_with("assistant", parts(item.content or item.summary))[0].content)]
        case "function_call":
            call = as_tool_call({"id": item.call_id, "name": item.name, "arguments": item.arguments})
            return [Message("assistant", "", tool_calls=(call,))]
        case "function_call_output":
            return message_with("tool", parts(item.output), tool_call_id=item.call_id or "")
        case "item_reference":
            raise invalid(_STATELESS)
    raise invalid(
        f"Input of the type {item.type:.40} is not supported. Send messages, function calls and their output."
    )
