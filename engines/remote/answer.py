"""A server's chunks as the events of a reply."""

import time
from collections.abc import Iterator

from chatui.engines.conversation import FinishReason, Reply, Request, Text, Token, Usage
from chatui.engines.remote.chunks import Chance, Chunk, Counts, Delta
from chatui.engines.remote.pieces import ServerPieces
from chatui.engines.text.reasoning import ReasoningSplitter
from chatui.engines.text.stops import StopMatcher

_IMPOSSIBLE = -9999.0  # OpenAI's own stand-in for minus infinity.


class Answer:
    def __init__(self, request: Request, pieces: ServerPieces) -> None:
        self._pieces = pieces
        self._splitter, self._stops = ReasoningSplitter(), StopMatcher(request.stop)
        self._texts: list[Text] = []
        self._counts = Counts()
        self._began = time.perf_counter()
        self._first_token_at = 0.0
        self.ids: list[int] = []
        self.has_probabilities = False
        self.finish_reason = ""

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def take(self, chunk: Chunk) -> Iterator[Token | Text]:
        self._counts = chunk.usage or self._counts
        for choice in (chunk.choices or ())[:1]:
            self.finish_reason = choice.finish_reason or self.finish_reason
            delta = choice.delta or choice.message or Delta()
            thought, text = delta.reasoning_content or delta.reasoning or "", delta.content or ""
            chances = (choice.logprobs.content or []) if choice.logprobs else []
            self.has_probabilities |= bool(chances)
            # Without probabilities, a chunk stands for one token, as it does on most servers.
            for chance in chances or [Chance(thought + text)] * bool(thought or text):
                self._first_token_at = self._first_token_at or time.perf_counter()
                yield self._token(chance)
            yield from self._kept([Text(thought, is_reasoning=True), *self._splitter.push(text)])

    def finish(self) -> list[Text]:
        held = self._kept(self._splitter.finish())
        if rest := self._stops.finish():
            held.append(Text(rest))
            self._texts.append(held[-1])
        return held

    def reply(self, reason: FinishReason, seed: int, limit: int | None, estimated_prompt: int) -> Reply:
        now, counts = time.perf_counter(), self._counts
        usage = Usage(counts.prompt_tokens or estimated_prompt, counts.completion_tokens or len(self.ids))
        return Reply(
            text="".join(piece.text for piece in self._texts if not piece.is_reasoning),
            reasoning="".join(piece.text for piece in self._texts if piece.is_reasoning),
            finish_reason=reason,
            context_full=reason == "length" and bool(limit and 0 < (counts.completion_tokens or 0) < limit),
            seed=seed,
            prompt_token_ids=(),
            token_ids=tuple(self.ids),
            prefill_s=(self._first_token_at or now) - self._began,
            decode_s=max(now - (self._first_token_at or now), 1e-9),
            usage=usage,
        )

    def _token(self, chance: Chance) -> Token:
        learn = self._pieces.learn
        others = chance.top_logprobs or ()
        top = [(learn(one.token, one.id), _IMPOSSIBLE if one.logprob is None else one.logprob) for one in others]
        self.ids.append(learn(chance.token, chance.id))
        logprob = None if chance.logprob is None else min(chance.logprob, 0)
        return Token(self.ids[-1], logprob, tuple(sorted(((id, min(p, 0)) for id, p in top), key=lambda one: -one[1])))

    def _kept(self, pieces: list[Text]) -> list[Text]:
        pieces = [piece if piece.is_reasoning else Text(self._stops.push(piece.text)) for piece in pieces]
        pieces = [piece for piece in pieces if piece.text]
        self._texts += pieces
        return pieces
