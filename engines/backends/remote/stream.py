"""A server's chunks as the events of a reply."""

import codecs
import time
from collections.abc import Iterator

from chatui.engines.backends.remote.calls import joined_calls
from chatui.engines.backends.remote.chunks import MIN_LOGPROB, CallPiece, Chunk, TokenLogprob
from chatui.engines.backends.remote.tokenizer import ServerVocabulary
from chatui.engines.core.events import Event, FinishReason, Reclassified, Reply, Token, Usage
from chatui.engines.core.messages import Request
from chatui.engines.core.tools import ToolCall
from chatui.engines.text.special_tokens import REASONING_TAGS, THINK_TAG
from chatui.engines.text.stream import TextStream

_END_TAG = REASONING_TAGS[THINK_TAG]


class _SurrogateJoiner:
    """A server that counts in UTF-16 may put the halves of a character in two chunks."""

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-16-le")("replace").decode

    def push(self, text: str) -> str:
        return self._decode(text.encode("utf-16-le", "surrogatepass"))


class ChunkStream:
    """Some templates open the reasoning block themselves, and a server with no parser then sends only its end tag.

    `opens_in_reasoning` is what to expect of that, or `None` if it is not known. A wrong guess is corrected by a
    `Reclassified` event, and the attribute then holds what was found.
    """

    def __init__(
        self, request: Request, vocabulary: ServerVocabulary, max_tokens: int | None, opens_in_reasoning: bool | None
    ) -> None:
        self._stops, self._vocabulary, self._max_tokens = request.stop, vocabulary, max_tokens
        self.opens_in_reasoning = opens_in_reasoning
        # In a chat that mentions the end tag, a reply that holds one is probably quoting it.
        self._expects_lone_end_tag = not any(_END_TAG in message.content for message in request.messages)
        self._restart(in_reasoning=bool(opens_in_reasoning))
        self._content = ""
        self._reasoning_joiner, self._content_joiner = _SurrogateJoiner(), _SurrogateJoiner()
        self._began = time.perf_counter()
        self._first_token_at = 0.0
        self.ids: list[int] = []
        self.prompt_tokens = self._completion_tokens = 0
        self._has_tools = bool(request.tools)
        self._call_pieces: list[CallPiece] = []
        self.tool_calls: list[ToolCall] = []
        self.has_logprobs = self.calls_a_tool = self.passed_limit = False
        self.finish_reason = ""
        """The server's own word."""

    @property
    def stopped(self) -> bool:
        """Whether chatui ended the reply, at a stop string or at the token limit."""
        return self._output.stopped or self.passed_limit

    @property
    def is_empty(self) -> bool:
        return not (self._output.text or self._output.reasoning or self.tool_calls)

    def push(self, chunk: Chunk) -> Iterator[Event]:
        self.prompt_tokens = chunk.prompt_tokens or self.prompt_tokens
        self.finish_reason = chunk.finish_reason or self.finish_reason
        self.calls_a_tool |= bool(chunk.calls)
        reasoning, content = self._reasoning_joiner.push(chunk.reasoning), self._content_joiner.push(chunk.text)
        called = "".join(piece.name + piece.arguments for piece in chunk.calls if self._has_tools)
        if (reasoning or content or called) and self._is_at_limit():
            self.passed_limit, self.finish_reason = True, "length"
            return
        self._completion_tokens = chunk.completion_tokens or self._completion_tokens
        self.has_logprobs |= bool(chunk.logprobs)
        tokens = chunk.logprobs
        if not tokens and (reasoning or content or called):  # A chunk then stands for one token, as on most servers.
            tokens = (TokenLogprob(reasoning + content + called.encode(errors="replace").decode()),)
        self._call_pieces += chunk.calls if self._has_tools else ()
        for token in tokens:
            self._first_token_at = self._first_token_at or time.perf_counter()
            yield self._token(token)
        if reasoning:
            yield from self._push_reasoning(reasoning)
        if content:
            yield from self._push_content(content)

    def finish(self) -> Iterator[Event]:
        if self.finish_reason == "stop" and self._content:  # Only a whole reply shows that no end tag comes.
            if self._starts_in_reasoning and self._output.reasoning_end:
                yield from self._reclassify(in_reasoning=False)
            self.opens_in_reasoning = self._starts_in_reasoning
        for call in joined_calls(self._call_pieces):
            if isinstance(call, ToolCall):
                self.tool_calls.append(call)
                yield call
            else:
                yield from self._output.push(call.text)
        yield from self._output.finish()

    def reply(self, reason: FinishReason, seed: int, estimated_prompt_tokens: int) -> Reply:
        now, counted = time.perf_counter(), self._completion_tokens
        is_short_of_limit = 0 < counted < (self._max_tokens or 0)
        return Reply(
            text=self._output.text,
            reasoning=self._output.reasoning,
            finish_reason=reason,
            context_full=reason == "length" and is_short_of_limit and not self.passed_limit,
            seed=seed,
            prompt_token_ids=(),
            token_ids=tuple(self.ids),
            prefill_s=(self._first_token_at or now) - self._began,
            decode_s=max(now - (self._first_token_at or now), 1e-9),
            usage=Usage(self.prompt_tokens or estimated_prompt_tokens, counted or len(self.ids)),
            reasoning_tags=self._output.reasoning_tags,
            tool_calls=tuple(self.tool_calls),
        )

    def _is_at_limit(self) -> bool:
        return self._max_tokens is not None and max(len(self.ids), self._completion_tokens) >= self._max_tokens

    def _push_content(self, text: str) -> Iterator[Event]:
        search_from = max(len(self._content) - len(_END_TAG) + 1, 0)
        self._content += text
        end = self._content.find(_END_TAG, search_from)
        if end >= 0 and self._expects_lone_end_tag and not self._starts_in_reasoning:
            self._expects_lone_end_tag = False
            before = self._content[:end]
            is_in_code = before.count("`") % 2 == 1
            if THINK_TAG not in before and not is_in_code:
                yield from self._reclassify(in_reasoning=True)
                return
        yield from self._output.push(text)

    def _push_reasoning(self, text: str) -> Iterator[Event]:
        """A server that sends reasoning in a field of its own has a parser, so its content is all answer."""
        if self._starts_in_reasoning:
            yield from self._reclassify(in_reasoning=False)
        self.opens_in_reasoning = self._expects_lone_end_tag = False
        yield from self._output.push_reasoning(text)

    def _restart(self, *, in_reasoning: bool) -> None:
        self._starts_in_reasoning = in_reasoning
        self._output = TextStream(self._stops, f"{THINK_TAG}\n" if in_reasoning else "")

    def _reclassify(self, *, in_reasoning: bool) -> Iterator[Event]:
        """Parse the content so far again, as starting inside or outside a reasoning block."""
        self.opens_in_reasoning = in_reasoning
        self._restart(in_reasoning=in_reasoning)
        self._output.push(self._content)
        yield Reclassified(self._output.text, self._output.reasoning)
        if self._output.reasoning_tags:
            yield self._output.reasoning_tags

    def _token(self, drawn: TokenLogprob) -> Token:
        add = self._vocabulary.add
        top = [(add(one.token, one.id), MIN_LOGPROB if one.logprob is None else one.logprob) for one in drawn.top]
        self.ids.append(add(drawn.token, drawn.id))
        return Token(self.ids[-1], drawn.logprob, tuple(sorted(top, key=lambda one: -one[1])), drawn.token)
