"""The generation loop of one reply: it asks the scheduler for logits and samples from them, until something ends it."""

import random
import time
from collections import deque
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import (
    BrokenReply,
    Event,
    FinishReason,
    PromptLogprobs,
    Reply,
    SamplingChanged,
    Started,
    Token,
)
from chatui.engines.core.messages import Prompt, Submission
from chatui.engines.core.progress import Notice, Progress
from chatui.engines.generation.drafters.protocol import Draft
from chatui.engines.generation.penalties import Penalties
from chatui.engines.generation.reply_runner import AwaitStep, Events, IsCancelled
from chatui.engines.generation.sampler import keyed_draw, logprobs_of, sample, sample_draft
from chatui.engines.generation.scheduler import ScheduledSequence, Scheduler
from chatui.engines.generation.speculation import DraftSource, Speculator
from chatui.engines.generation.top_k import Floats
from chatui.engines.text.detokenizer import Detokenizer
from chatui.engines.text.stream import TokenStream
from chatui.engines.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # It imports llguidance.
    from chatui.engines.generation.grammar import Grammar

_MAX_CLOSING_DELAY = 4


class GenerationLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        stream: TokenStream,
        end_ids: frozenset[int],
        prompt: Prompt,
        submission: Submission,
        is_cancelled: IsCancelled,
        draft_sources: Sequence[DraftSource],
        grammar: "Grammar | None" = None,
    ) -> None:
        engine, request, control = scheduler.engine, submission.request, submission.control
        self._scheduler, self._tokenizer, self._stream = scheduler, tokenizer, stream
        self._owner, self._await_step = submission.owner, AwaitStep(scheduler.step)
        self._prompt, self._request, self._control = prompt, request, control
        self._end_ids = frozenset() if request.ignore_eos else end_ids
        self._sampling = control.sampling
        self._seed = random.SystemRandom().getrandbits(32) if self._sampling.seed is None else self._sampling.seed
        self._ids = list(request.resume_ids)
        self._context_room = engine.info.context - len(prompt.ids)
        self._penalties = Penalties(tokenizer, engine.info.vocab_size, self._ids)
        speculates = request.speculate and engine.draft_tokens and not request.prompt_logprobs
        self._draft_sources = draft_sources if speculates else ()
        self._vocab_size = engine.info.vocab_size
        self._is_cancelled, self._grammar = is_cancelled, grammar
        self._forced: deque[int] = deque()
        if prompt.reply_start and not self._ids:
            self._forced.extend(tokenizer.encode_markup(prompt.reply_start))
        self._closing_delay = self._cached_tokens = 0
        self._end_token: Token | None = None

    def run(self) -> Events:
        began = time.perf_counter()
        ids = self._prompt.ids[:1] if self._request.prompt_logprobs else (*self._prompt.cache_ids, *self._ids)
        sequence = self._scheduler.add(ids, self._owner, self._prompt.pictures)
        self._speculator = Speculator(self._draft_sources, sequence, self._scheduler.costs)
        try:
            logits = yield from self._prefill(sequence)
            if self._request.prompt_logprobs:
                logits = yield from self._score_prompt(sequence, logits)
            prefilled = time.perf_counter()
            try:
                reason: FinishReason = "cancelled"
                if logits is not None:
                    reason = yield from self._decode(sequence, logits)
            except ChatuiError as error:
                yield from self._stream.finish()
                raise BrokenReply(str(error), self._reply("cancelled", prefilled - began, prefilled)) from error
        finally:
            self._scheduler.remove(sequence)
            self._speculator.close()
        yield from self._stream.finish()
        if reason == "stop" and (calls := self._stream.output.calls) and calls.has_broken_call:
            yield Notice("The model began a tool call that cannot be read, so it stands as text. Try again.")
        yield self._reply(reason, prefilled - began, prefilled)

    def _reply(self, reason: FinishReason, prefill_s: float, prefilled: float) -> Reply:
        return Reply(
            text=self._stream.output.text,
            reasoning=self._stream.output.reasoning,
            finish_reason=reason,
            context_full=reason == "length" and len(self._ids) >= self._context_room,
            seed=self._seed,
            prompt_token_ids=self._prompt.ids,
            token_ids=tuple(self._ids),
            prefill_s=prefill_s,
            decode_s=time.perf_counter() - prefilled,
            reasoning_tags=self._stream.output.reasoning_tags,
            prompt_time=self._prompt.time,
            cached_tokens=min(self._cached_tokens, len(self._prompt.ids)),
            tool_calls=tuple(self._stream.output.tool_calls),
            stop_string=self._stream.output.stop_string,
            end_token=self._end_token,
        )

    def _prefill(self, sequence: ScheduledSequence) -> Generator[Event | AwaitStep, None, Floats | None]:
        while not self._is_cancelled() and not self._scheduler.admit(sequence):
            yield _progress(sequence, 0)
            yield self._await_step
        reused = self._cached_tokens = sequence.computed
        for picture in self._prompt.pictures:
            if picture.positions[-1] >= reused and not self._is_cancelled():
                yield Progress("Looking at the picture")
                picture.embeddings()  # Here, a failure ends only this reply.
        resumed = self._stream.resume(self._ids)
        if self._grammar:
            self._grammar.resume(self._ids)
        yield Started(self._prompt.ids, reused, self._prompt.left_out, self._seed, self._prompt.time)
        yield from resumed
        return (yield from self._logits(sequence, reused, is_prompt=True))

    def _score_prompt(
        self, sequence: ScheduledSequence, rows: Floats | None
    ) -> Generator[Event | AwaitStep, None, Floats | None]:
        """The sequence holds the first token. The rest go in as drafts would, since those get logits each."""
        ids, text = self._prompt.ids, Detokenizer(self._tokenizer, ())
        scored, count = [Token(ids[0], text=text.push(ids[0]))], max(self._request.top_logprobs, 1)
        while rows is not None:
            for token, row in zip(ids[len(scored) : len(scored) + len(rows)], rows, strict=False):
                scored.append(Token(token, *logprobs_of(token, row, count), text=text.push(token)))
            if (fed := len(sequence.ids)) == len(ids):
                yield PromptLogprobs(tuple(scored))
                return rows[-1:]
            self._scheduler.extend(sequence, ids[fed : fed + 1 + max(self._scheduler.draft_room(fed + 1), 0)])
            rows = yield from self._logits(sequence)
        return None

    def _decode(self, sequence: ScheduledSequence, rows: Floats) -> Generator[Event | AwaitStep, None, FinishReason]:
        """Row `n` follows the first `n` drafted tokens. It is used only if those are the tokens that were drawn."""
        draft: list[int] = []
        while True:
            before_drafts, accepted = len(self._prompt.ids) + len(self._ids), 0
            while not (reason := (yield from self._advance(rows[accepted]))):
                if accepted + 1 == len(rows) or draft[accepted] != self._ids[-1]:
                    break
                accepted += 1
            if len(rows) > 1:
                self._scheduler.reject_drafts(sequence, before_drafts + accepted)
            if reason:
                return reason
            room = min(self._tokens_left() - 1, self._scheduler.draft_room(len(self._prompt.ids) + len(self._ids)))
            draft = self._drafts(room)
            self._scheduler.extend(sequence, [self._ids[-1], *draft])
            if (next_rows := (yield from self._logits(sequence))) is None:
                return "cancelled"
            rows = next_rows

    def _drafts(self, room: int) -> list[int]:
        """Text that a grammar forces is a draft that cannot fail."""
        if self._grammar and room > 0 and (forced := self._grammar.forced()):
            return forced[:room]
        drafts = self._speculator.propose(room, self._choose_draft)
        return self._grammar.allowed_start(drafts) if self._grammar else drafts

    def _logits(
        self, sequence: ScheduledSequence, reused: int = 0, is_prompt: bool = False
    ) -> Generator[Event | AwaitStep, None, Floats | None]:
        """Wait for the logits that the sequence asked for. None if the reply is cancelled first."""
        while sequence.logits is None:
            if sequence.error:
                raise sequence.error
            if is_prompt or sequence.lacks_memory or not sequence.is_decoding:
                yield _progress(sequence, reused)
            if self._is_cancelled():
                return None
            yield self._await_step
        return sequence.logits

    def _advance(self, logits: Floats) -> Generator[Event, None, FinishReason | None]:
        """Add one token to the reply, with the current settings. Returns the finish reason if that ends it."""
        if (sampling := self._control.sampling) is not self._sampling:
            if sampling != self._sampling:
                yield SamplingChanged(len(self._ids), sampling)
            self._sampling = sampling
        if reason := self._finish_reason():
            return reason
        token = self._choose(logits)
        if token in self._end_ids or (self._grammar and token in self._grammar.end_ids):
            self._end_token = self._described(token, logits, self._tokenizer.piece(token))
            return "stop"
        self._ids.append(token)
        self._penalties.add(token)
        self._speculator.add(token)
        text, events = self._stream.push(token)
        yield self._described(token, logits, text)
        yield from events
        if self._grammar:
            self._grammar.add(token)
        return "stop" if self._stream.output.stopped else self._finish_reason()

    def _described(self, token: int, logits: Floats, text: str) -> Token:
        count = self._request.top_logprobs
        return Token(token, *logprobs_of(token, logits, count), text=text) if count else Token(token, text=text)

    def _choose(self, logits: Floats) -> int:
        if self._control.end_thinking and not self._forced and (end_tag := self._stream.output.reasoning_end):
            self._forced.extend(self._closing_tokens(end_tag))
        if self._forced:
            return self._forced.popleft()
        logits = self._penalties.apply(logits, self._sampling)
        return sample(self._grammar.apply(logits) if self._grammar else logits, self._sampling, self._draw(0))

    def _choose_draft(self, logits: Floats, ahead: int) -> Draft:
        """With the draw that the model will get there, so that the two agree as often as they can."""
        logits = logits[: self._vocab_size]  # Models with one tokenizer may pad their vocabularies differently.
        if len(logits) < self._vocab_size:
            logits = np.pad(logits, (0, self._vocab_size - len(logits)), constant_values=-np.inf)
        return Draft(*sample_draft(self._penalties.apply(logits, self._sampling), self._sampling, self._draw(ahead)))

    def _draw(self, ahead: int) -> float:
        seed = self._sampling.seed
        return keyed_draw(self._seed if seed is None else seed, len(self._ids) + ahead)

    def _closing_tokens(self, end_tag: str) -> list[int]:
        """The tokens that end the thinking; none yet if the line break would merge with the last token.

        The next prompt is tokenized from text, and only the same tokens reuse the cache.
        """
        encode = self._tokenizer.encode_markup
        if starts := self._stream.output.format.answer_starts:
            return encode(end_tag + starts[0].removeprefix(end_tag))
        tail = self._tokenizer.decode(self._ids[-4:])
        closing = f"{end_tag}\n\n" if tail.endswith("\n") else f"\n{end_tag}\n\n"
        self._closing_delay += 1
        if self._grammar and self._request.is_constrained:
            return encode(end_tag)  # The grammar decides about the whitespace.
        would_merge = encode(tail + closing) != encode(tail) + encode(closing)
        if would_merge and self._closing_delay <= _MAX_CLOSING_DELAY:
            return []
        return encode(closing)

    def _finish_reason(self) -> FinishReason | None:
        if self._is_cancelled():
            return "cancelled"
        if self._grammar and self._grammar.is_complete:
            return "stop"
        return "length" if self._tokens_left() <= 0 else None

    def _tokens_left(self) -> int:
        """How many more tokens may be drawn. The token limit counts only the tokens after `resume_ids`."""
        limit = self._control.sampling.max_tokens
        allowed = self._context_room if limit is None else len(self._request.resume_ids) + limit
        return min(allowed, self._context_room) - len(self._ids)


def _progress(sequence: ScheduledSequence, reused: int) -> Progress:
    if sequence.lacks_memory:
        return Progress("Waiting for memory")
    computed = sequence.follows[0].computed if sequence.follows else sequence.computed
    start = min(reused, computed)
    return Progress("Reading the prompt", computed - start, len(sequence.ids) - start, "tokens")
