"""OpenAI's /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from chatui.app.config import LayeredSettings
from chatui.app.server.api_request import (
    ApiRequest,
    PictureReader,
    chat_prompt,
    effort_fields,
    message_with,
    tool_fields,
)
from chatui.app.server.dialects.dialect import LEAST_LOGPROB, Json, json_text, parsed
from chatui.app.server.dialects.openai_choices import ChoiceFields, ChoicesDialect, finish_reason
from chatui.app.server.errors import invalid
from chatui.app.server.exchange import Choice, Piece
from chatui.engines.core.events import Reply, Text, Token
from chatui.engines.core.messages import Message
from chatui.engines.core.pictures import Picture
from chatui.engines.core.tools import ToolCall, as_tool


class _ImageUrl(Struct):
    url: str


class _Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: _ImageUrl | str | None = None


class _Message(Struct):
    role: str
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None


class _Function(Struct):
    name: str


class _NamedTool(Struct):
    function: _Function


class _TemplateSettings(Struct):
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None


class _Fields(ChoiceFields, kw_only=True):
    messages: list[_Message]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[Json] | None = None
    tool_choice: str | _NamedTool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: _TemplateSettings | None = None


class Chat(ChoicesDialect):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    fields: _Fields

    def read(self, content: Json, defaults: LayeredSettings) -> ApiRequest:
        fields = self.fields = parsed(content, _Fields)
        self._calls_sent: Counter[int] = Counter()
        pictures, template = PictureReader(), fields.chat_template_kwargs or _TemplateSettings()
        messages = [message for given in fields.messages for message in _messages(given, pictures)]
        settings = fields.request_fields((fields.top_logprobs or 0) if fields.logprobs else None)
        settings |= effort_fields(fields.reasoning_effort or template.reasoning_effort)
        if template.enable_thinking is not None:
            settings["thinking"] = template.enable_thinking
        tools, choice = [as_tool(tool) for tool in fields.tools or ()], fields.tool_choice or "auto"
        if isinstance(choice, str):
            settings |= tool_fields(tools, choice)
        else:
            settings |= tool_fields(tools, "required", choice.function.name)
        limit = fields.max_tokens if fields.max_completion_tokens is None else fields.max_completion_tokens
        return ApiRequest(
            model=fields.model or "",
            prompts=[chat_prompt(defaults, messages, **settings)],
            sampling=fields.sampling(None if limit == -1 else limit),
            stream=bool(fields.stream),
            n=1 if fields.n is None else fields.n,
            single_call=fields.parallel_tool_calls is False,
        )

    def whole_choice(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": choice.text if choice.text or not choice.calls else None}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.calls:
            message["tool_calls"] = [_call(call) for call in choice.calls]
        return {"message": message, "logprobs": self._logprobs(choice.tokens) if self.fields.logprobs else None}

    def begin(self) -> Iterable[bytes]:
        return (self.chunk(index, {"delta": {"role": "assistant", "content": ""}}) for index in range(self.request.n))

    def stream(self, choice: Choice, piece: Piece) -> Iterable[bytes]:
        index = choice.index
        match piece:
            case Token() if self.fields.logprobs:
                yield self.chunk(index, {"delta": {}, "logprobs": self._logprobs([piece])})
            case Text(text, is_reasoning):
                yield self.chunk(index, {"delta": {"reasoning_content" if is_reasoning else "content": text}})
            case ToolCall():
                yield self.chunk(index, {"delta": {"tool_calls": [{"index": self._calls_sent[index], **_call(piece)}]}})
                self._calls_sent[index] += 1
            case Reply():
                yield self.chunk(index, {"delta": {}}, finish_reason(choice))

    def keep_alive(self) -> bytes:
        running = next((choice.index for choice in self.exchange.choices if not choice.reply), 0)
        return self.chunk(running, {"delta": {"content": ""}})

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        def entry(text: str, logprob: float | None) -> Json:
            return {"token": text, "logprob": max(logprob or 0.0, LEAST_LOGPROB), "bytes": list(text.encode())}

        def likeliest(token: Token) -> list[Json]:
            top = token.top_logprobs[: self.fields.top_logprobs or 0]
            return [entry(self.vocabulary.piece(id), logprob) for id, logprob in top]

        return {"content": [entry(token.text, token.logprob) | {"top_logprobs": likeliest(token)} for token in tokens]}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json_text(call.arguments)}}


def _messages(given: _Message, pictures: PictureReader) -> list[Message]:
    def parts() -> Iterator[str | Picture]:
        for part in given.content if isinstance(given.content, list) else [_Part("text", given.content or "")]:
            if part.type in ("text", "refusal"):
                yield part.text or part.refusal
            elif part.type == "image_url":
                yield pictures.from_url(part.image_url.url if isinstance(part.image_url, _ImageUrl) else part.image_url)
            else:
                raise invalid(f"Content of the type {part.type:.40} is not supported. Send text or image_url.")

    reasoning = given.reasoning_content or given.reasoning or ""
    calls, call_id = given.tool_calls or (), given.tool_call_id or ""
    return message_with(given.role, parts(), reasoning=reasoning, tool_calls=calls, tool_call_id=call_id)
