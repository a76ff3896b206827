"""OpenAI's /v1/completions: text or token ids without a template, and the prompt's logprobs for evaluations."""

from collections import Counter
from collections.abc import Iterable, Sequence

from chatui.app.config import LayeredSettings
from chatui.app.server import limits
from chatui.app.server.api_request import ApiRequest, raw_prompt
from chatui.app.server.dialects.dialect import LEAST_LOGPROB, Json, parsed
from chatui.app.server.dialects.openai_choices import ChoiceFields, ChoicesDialect, finish_reason
from chatui.app.server.errors import invalid
from chatui.app.server.exchange import Choice, Piece
from chatui.engines.core.events import PromptLogprobs, Reply, Started, Text, Token

DEFAULT_MAX_TOKENS = 16  # The API's own. A base model may never stop by itself.


class _Fields(ChoiceFields, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool | None = None
    logprobs: int | None = None
    suffix: str | None = None


class Completions(ChoicesDialect):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    fields: _Fields

    def read(self, content: Json, defaults: LayeredSettings) -> ApiRequest:
        fields = self.fields = parsed(content, _Fields)
        self._offsets: Counter[int] = Counter()
        if fields.suffix:
            raise invalid("suffix is not supported. Write the model's fill-in-the-middle tokens into the prompt.")
        settings = fields.request_fields(fields.logprobs)
        settings["prompt_logprobs"] = bool(fields.echo) and fields.logprobs is not None
        self._only_echoes = fields.max_tokens == 0
        limit = (
            defaults.values.get("max_tokens", DEFAULT_MAX_TOKENS) if fields.max_tokens is None else fields.max_tokens
        )
        return ApiRequest(
            model=fields.model or "",
            prompts=[raw_prompt(defaults, one, **settings) for one in _prompts(fields.prompt)[: limits.CHOICES + 1]],
            sampling=fields.sampling(None if limit == -1 else limit or 1),
            stream=bool(fields.stream),
            n=1 if fields.n is None else fields.n,
        )

    @property
    def written_tokens(self) -> int:
        return 0 if self._only_echoes else super().written_tokens

    def whole_choice(self, choice: Choice) -> Json:
        if self._only_echoes:
            return {"text": self._echo(choice), "logprobs": self._logprobs(choice, choice.prompt_logprobs)}
        tokens = [*choice.prompt_logprobs, *_with_end_token(choice)]
        return {"text": self._echo(choice) + choice.text, "logprobs": self._logprobs(choice, tokens)}

    def stream(self, choice: Choice, piece: Piece) -> Iterable[bytes]:
        match piece:
            case Started() if self.fields.echo:
                yield self.chunk(choice.index, {"text": self._echo(choice)})
            case PromptLogprobs(tokens):
                yield self.chunk(choice.index, {"text": "", "logprobs": self._logprobs(choice, tokens)})
            case Token() if self.fields.logprobs is not None and not self._only_echoes:
                yield self.chunk(choice.index, {"text": "", "logprobs": self._logprobs(choice, [piece])})
            case Text(text) if not self._only_echoes:
                yield self.chunk(choice.index, {"text": text})
            case Reply():
                yield self.chunk(choice.index, {"text": ""}, finish_reason(choice))

    def keep_alive(self) -> bytes:
        return self.chunk(next((one.index for one in self.exchange.choices if not one.reply), 0), {"text": ""})

    def _echo(self, choice: Choice) -> str:
        request = choice.request
        if not self.fields.echo:
            return ""
        return self.vocabulary.decode(request.prompt_ids) if request.prompt_ids else request.messages[0].content

    def _logprobs(self, choice: Choice, tokens: Sequence[Token]) -> Json | None:
        if self.fields.logprobs is None:
            return None
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[choice.index])
            self._offsets[choice.index] += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [None if one.logprob is None else max(one.logprob, LEAST_LOGPROB) for one in tokens],
            "top_logprobs": [self._likeliest(token) for token in tokens],
            "text_offset": offsets,
        }

    def _likeliest(self, token: Token) -> dict[str, float] | None:
        """With the token itself. Of two that have the same text, the likelier stays."""
        if token.logprob is None:
            return None
        by_text: dict[str, float] = {}
        for id, logprob in (*token.top_logprobs[: self.fields.logprobs], (token.id, token.logprob)):
            by_text.setdefault(self.vocabulary.piece(id), max(logprob, LEAST_LOGPROB))
        return by_text


def _prompts(given: str | list[int | str | list[int]]) -> Sequence[str | list[int]]:
    if isinstance(given, str):
        return [given]
    ids, prompts = [one for one in given if isinstance(one, int)], [one for one in given if not isinstance(one, int)]
    if ids and prompts:
        raise invalid("prompt must be a text, token ids, or a list of either.")
    return prompts or [ids]


def _with_end_token(choice: Choice) -> list[Token]:
    """Evaluation tools ask for one token and drop the last logprob, so one must be there even if it ends the text."""
    end = choice.reply.end_token if choice.reply else None
    return [*choice.tokens, end] if end else choice.tokens
