"""What OpenAI's two APIs with `choices` share."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from chatui.app.server import limits
from chatui.app.server.api_request import stop_strings
from chatui.app.server.dialects.dialect import CommonFields, Dialect, Json, event
from chatui.app.server.errors import ApiError, invalid
from chatui.app.server.exchange import Choice


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _JsonSchema(Struct):
    schema: Json | None = None


class OutputFormat(Struct):
    """Chat nests the schema in `json_schema`, and the other APIs do not."""

    type: str
    schema: Json | None = None
    json_schema: _JsonSchema | None = None

    def required_schema(self) -> Json | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "text":
            return None
        if self.type == "json_object":
            return schema or {"type": "object"}
        if self.type != "json_schema" or schema is None:
            raise invalid("The output format must be text, json_object, or json_schema with its schema.")
        return schema


class ChoiceFields(CommonFields, kw_only=True):
    max_tokens: int | None = None
    n: int | None = None
    stop: str | list[str] | None = None
    stream_options: _StreamOptions | None = None
    response_format: OutputFormat | None = None
    logit_bias: Json | None = None

    def request_fields(self, top_logprobs: int | None) -> dict[str, Any]:
        """`top_logprobs` is None if the client wants no logprobs at all."""
        if self.logit_bias:
            raise invalid("logit_bias is not supported. Remove it, or use a JSON Schema.")
        if not 0 <= (top_logprobs or 0) <= limits.TOP_LOGPROBS:
            raise invalid(f"A request may ask for 0 to {limits.TOP_LOGPROBS} logprobs at each token.")
        return {
            "stop": stop_strings(self.stop),
            "ignore_eos": self.ignore_eos,
            "schema": self.response_format.required_schema() if self.response_format else None,
            "top_logprobs": 0 if top_logprobs is None else max(top_logprobs, 1),
        }


class ChoicesDialect(Dialect):
    id_prefix: str
    whole_object: str
    chunk_object: str
    fields: ChoiceFields

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...

    def whole(self) -> Json:
        choices = [self.entry(one.index, self.whole_choice(one), finish_reason(one)) for one in self.exchange.choices]
        return self._envelope(self.whole_object, choices) | {"usage": self._usage()}

    def end(self) -> Iterable[bytes]:
        if self.fields.stream_options and self.fields.stream_options.include_usage:
            yield event(self._envelope(self.chunk_object, []) | {"usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def fail(self, error: ApiError) -> bytes:
        return event(error.for_openai())

    def chunk(self, index: int, content: Json, reason: str | None = None) -> bytes:
        return event(self._envelope(self.chunk_object, [self.entry(index, content, reason)]))

    @staticmethod
    def entry(index: int, content: Json, reason: str | None) -> Json:
        return {"index": index, "logprobs": None, **content, "finish_reason": reason}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        exchange = self.exchange
        head = {"id": self.id_prefix + exchange.id, "object": kind, "created": int(exchange.created)}
        return head | {"model": exchange.model_name, "choices": choices}

    def _usage(self) -> Json:
        exchange, written = self.exchange, self.written_tokens
        return {
            "prompt_tokens": exchange.prompt_tokens,
            "completion_tokens": written,
            "total_tokens": exchange.prompt_tokens + written,
            "prompt_tokens_details": {"cached_tokens": exchange.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": exchange.reasoning_tokens},
        }

    @property
    def written_tokens(self) -> int:
        return self.exchange.output_tokens


def finish_reason(choice: Choice) -> str:
    return "length" if choice.ending == "context" else choice.ending
