"""A server's chunks as the events of a reply."""

import codecs
import time
from collections.abc import Iterator

from chatui.engines.backends.remote.chunks import IMPOSSIBLE, Chunk, TokenLogprob
from chatui.engines.backends.remote.tokenizer import ServerVocabulary
from chatui.engines.core.events import Event, FinishReason, Reclassified, Reply, Text, Token, Usage
from chatui.engines.core.messages import Request
from chatui.engines.text.reasoning import ReasoningSplitter
from chatui.engines.text.stops import StopMatcher

_OPENING, _END = "<think>", "</think>"


class _SurrogateJoiner:
    """A server that counts in UTF-16 may put the halves of a character in two chunks."""

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-16-le")("replace").decode

    def push(self, text: str) -> str:
        return self._decode(text.encode("utf-16-le", "surrogatepass"))


class Answer:
    """Some templates open the reasoning block themselves, and a server with no parser then sends only its end tag.

    `opens_in_reasoning` is what to expect of that, or `None` if it is not known. A wrong guess is corrected by a
    `Reclassified` event, and the attribute then holds what was found.
    """

    def __init__(
        self, request: Request, vocabulary: ServerVocabulary, max_tokens: int | None, opens_in_reasoning: bool | None
    ) -> None:
        self._request, self._vocabulary, self._max_tokens = request, vocabulary, max_tokens
        self.opens_in_reasoning = opens_in_reasoning
        self._may_close_unopened = not any(_END in message.content for message in request.messages)
        self._start_over(is_opened=bool(opens_in_reasoning))
        self._content = ""
        self._joiners = _SurrogateJoiner(), _SurrogateJoiner()
        self._began = time.perf_counter()
        self._first_token_at = 0.0
        self.ids: list[int] = []
        self.prompt_tokens = self._completion_tokens = 0
        self.has_probabilities = self.calls_a_tool = self.passed_limit = False
        self.finish_reason = ""

    @property
    def stopped(self) -> bool:
        return self._stops.stopped or self.passed_limit

    @property
    def is_empty(self) -> bool:
        return not self._texts

    def take(self, chunk: Chunk) -> Iterator[Event]:
        self.prompt_tokens = chunk.prompt_tokens or self.prompt_tokens
        self.finish_reason = chunk.finish_reason or self.finish_reason
        self.calls_a_tool |= chunk.calls_a_tool
        thought, text = self._joiners[0].push(chunk.reasoning), self._joiners[1].push(chunk.text)
        if (thought or text) and self._max_tokens and max(len(self.ids), self._completion_tokens) >= self._max_tokens:
            self.passed_limit, self.finish_reason = True, "length"
            return
        self._completion_tokens = chunk.completion_tokens or self._completion_tokens
        self.has_probabilities |= bool(chunk.logprobs)
        tokens = chunk.logprobs
        if not tokens and (thought or text):  # A chunk then stands for one token, as it does on most servers.
            tokens = (TokenLogprob(thought + text),)
        for token in tokens:
            self._first_token_at = self._first_token_at or time.perf_counter()
            yield self._token(token)
        if thought:
            yield from self._server_parses()
            yield from self._kept([Text(thought, is_reasoning=True)])
        if text:
            yield from self._more_content(text)

    def finish(self) -> Iterator[Event]:
        is_whole = self.finish_reason == "stop" and bool(self._content)
        if is_whole and self._is_opened and self._splitter.end_tag:
            yield self._read_again(is_opened=False)
        if is_whole and not self._is_opened:
            self.opens_in_reasoning = False
        yield from self._kept(self._splitter.finish())
        if rest := self._stops.finish():
            self._texts.append(Text(rest))
            yield Text(rest)

    def reply(self, reason: FinishReason, seed: int, estimated_prompt: int) -> Reply:
        now, counted, limit = time.perf_counter(), self._completion_tokens, self._max_tokens
        return Reply(
            text=self._joined(is_reasoning=False),
            reasoning=self._joined(is_reasoning=True),
            finish_reason=reason,
            context_full=reason == "length" and not self.passed_limit and bool(limit and 0 < counted < limit),
            seed=seed,
            prompt_token_ids=(),
            token_ids=tuple(self.ids),
            prefill_s=(self._first_token_at or now) - self._began,
            decode_s=max(now - (self._first_token_at or now), 1e-9),
            usage=Usage(self.prompt_tokens or estimated_prompt, counted or len(self.ids)),
            reasoning_tags=self._splitter.tags,
        )

    def _more_content(self, text: str) -> Iterator[Event]:
        searched = max(len(self._content) - len(_END) + 1, 0)
        self._content += text
        had_tags = self._splitter.tags
        if self._may_close_unopened and not self._is_opened and (end := self._content.find(_END, searched)) >= 0:
            self._may_close_unopened = False
            before = self._content[:end]
            is_quoted = _OPENING in before or before.count("`") % 2 == 1
            if not is_quoted:
                yield self._read_again(is_opened=True)
                text = ""
        yield from self._kept(self._splitter.push(text))
        if self._splitter.tags and not had_tags:
            yield self._splitter.tags

    def _server_parses(self) -> Iterator[Event]:
        """It sends reasoning in a field of its own, so its content is all answer."""
        if self._is_opened:
            yield self._read_again(is_opened=False)
        self.opens_in_reasoning = self._may_close_unopened = False

    def _start_over(self, *, is_opened: bool) -> None:
        self._is_opened = is_opened
        self._splitter = ReasoningSplitter(f"{_OPENING}\n" if is_opened else "")
        self._stops = StopMatcher(self._request.stop)
        self._texts: list[Text] = []

    def _read_again(self, *, is_opened: bool) -> Reclassified:
        self.opens_in_reasoning = is_opened
        self._start_over(is_opened=is_opened)
        self._kept(self._splitter.push(self._content))
        return Reclassified(self._joined(is_reasoning=False), self._joined(is_reasoning=True))

    def _joined(self, *, is_reasoning: bool) -> str:
        return "".join(piece.text for piece in self._texts if piece.is_reasoning == is_reasoning)

    def _token(self, drawn: TokenLogprob) -> Token:
        add = self._vocabulary.add
        top = [(add(one.token, one.id), IMPOSSIBLE if one.logprob is None else one.logprob) for one in drawn.top]
        self.ids.append(add(drawn.token, drawn.id))
        return Token(self.ids[-1], drawn.logprob, tuple(sorted(top, key=lambda one: -one[1])))

    def _kept(self, pieces: list[Text]) -> list[Text]:
        pieces = [piece if piece.is_reasoning else Text(self._stops.push(piece.text)) for piece in pieces]
        pieces = [piece for piece in pieces if piece.text]
        self._texts += pieces
        return pieces
