"""The generation loop of one reply: prefill, then decode until something ends it."""

import random
import time
from collections import deque
from collections.abc import Generator, Iterator

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import BrokenReply, Event, FinishReason, Reply, SamplingChanged, Started, Token
from chatui.engines.core.messages import Control, Prompt, Request
from chatui.engines.core.progress import Progress
from chatui.engines.generation.drafters.prompt_lookup import PromptLookup
from chatui.engines.generation.penalties import Penalties
from chatui.engines.generation.prefix_cache import PrefixCache
from chatui.engines.generation.reply_runner import IsCancelled
from chatui.engines.generation.sampler import keyed_draw, logprobs_of, sample
from chatui.engines.generation.top_k import Floats
from chatui.engines.text.stream import TokenStream
from chatui.engines.text.tokenizer import Tokenizer

_MAX_CLOSING_DELAY = 4


class GenerationLoop:
    def __init__(
        self,
        cache: PrefixCache,
        tokenizer: Tokenizer,
        stream: TokenStream,
        end_ids: frozenset[int],
        prompt: Prompt,
        request: Request,
        control: Control,
        is_cancelled: IsCancelled,
    ) -> None:
        engine = cache.engine
        self._cache, self._tokenizer, self._stream = cache, tokenizer, stream
        self._prompt, self._request, self._control = prompt, request, control
        self._end_ids = frozenset() if request.ignore_eos else end_ids
        self._sampling = control.sampling
        self._seed = random.SystemRandom().getrandbits(32) if self._sampling.seed is None else self._sampling.seed
        self._ids = list(request.resume_ids)
        self._context_room = engine.info.context - len(prompt.ids)
        self._penalties = Penalties(tokenizer, engine.info.vocab_size, self._ids)
        self._drafter = PromptLookup((*prompt.ids, *self._ids), engine.draft_tokens if request.speculate else 0)
        self._is_cancelled = is_cancelled
        self._forced: deque[int] = deque()
        if prompt.reply_start and not self._ids:
            self._forced.extend(tokenizer.encode_markup(prompt.reply_start))
        self._closing_delay = 0

    def run(self) -> Iterator[Event]:
        began = time.perf_counter()
        known = (*self._prompt.ids, *self._ids)
        reused = self._cache.keep_prefix(known[:-1])  # The last token is always fed, for its logits.
        yield Started(self._prompt.ids, reused, self._prompt.left_out, self._seed, self._prompt.time)
        yield from self._stream.resume(self._ids)
        logits = yield from self._prefill(known[reused:])
        prefilled = time.perf_counter()
        try:
            reason: FinishReason = "cancelled"
            if logits is not None:
                reason = yield from self._decode(logits)
        except ChatuiError as error:
            yield from self._stream.finish()
            raise BrokenReply(str(error), self._reply("cancelled", prefilled - began, prefilled)) from error
        yield from self._stream.finish()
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
        )

    def _prefill(self, ids: tuple[int, ...]) -> Generator[Event, None, Floats | None]:
        chunk = self._cache.engine.chunk_tokens
        logits = None
        for start in range(0, len(ids), chunk):
            yield Progress("Reading the prompt", start, len(ids), "tokens")
            if self._is_cancelled():
                return None
            logits = self._cache.feed(ids[start : start + chunk], "last" if start + chunk >= len(ids) else "none")
        return logits

    def _decode(self, rows: Floats) -> Generator[Event, None, FinishReason]:
        """Row `n` follows the first `n` drafted tokens. It is used only if those are the tokens that were drawn."""
        draft: list[int] = []
        while True:
            accepted = 0
            while True:
                if reason := (yield from self._advance(rows[accepted])):
                    return reason
                if accepted == len(draft) or draft[accepted] != self._ids[-1]:
                    break
                accepted += 1
            if draft:
                self._drafter.learn(len(draft), accepted)
                if accepted < len(draft):
                    self._cache.rewind(len(self._prompt.ids) + len(self._ids) - 1)
            draft = self._drafter.propose(self._tokens_left() - 1)
            rows = self._cache.feed([self._ids[-1], *draft], "all" if draft else "last")

    def _advance(self, logits: Floats) -> Generator[Event, None, FinishReason | None]:
        """Add one token to the reply, with the current settings. Returns the finish reason if that ends it."""
        if (sampling := self._control.sampling) is not self._sampling:
            if sampling != self._sampling:
                yield SamplingChanged(len(self._ids), sampling)
            self._sampling = sampling
        if reason := self._finish_reason():
            return reason
        token = self._choose(logits)
        if token in self._end_ids:
            return "stop"
        self._ids.append(token)
        self._penalties.add(token)
        self._drafter.add(token)
        text, events = self._stream.push(token)
        if count := self._request.top_logprobs:
            yield Token(token, *logprobs_of(token, logits, count), text=text)
        else:
            yield Token(token, text=text)
        yield from events
        return "stop" if self._stream.output.stopped else self._finish_reason()

    def _choose(self, logits: Floats) -> int:
        if self._control.end_thinking and not self._forced and (end_tag := self._stream.output.reasoning_end):
            self._forced.extend(self._closing_tokens(end_tag))
        if self._forced:
            return self._forced.popleft()
        sampling = self._sampling
        draw = keyed_draw(self._seed if sampling.seed is None else sampling.seed, len(self._ids))
        return sample(self._penalties.apply(logits, sampling), sampling, draw)

    def _closing_tokens(self, end_tag: str) -> list[int]:
        """The tokens that end the thinking; none yet if the line break would merge with the last token.

        The next prompt is tokenized from text, and only the same tokens reuse the cache.
        """
        encode = self._tokenizer.encode_markup
        tail = self._tokenizer.decode(self._ids[-4:])
        closing = f"{end_tag}\n\n" if tail.endswith("\n") else f"\n{end_tag}\n\n"
        self._closing_delay += 1
        would_merge = encode(tail + closing) != encode(tail) + encode(closing)
        if would_merge and self._closing_delay <= _MAX_CLOSING_DELAY:
            return []
        return encode(closing)

    def _finish_reason(self) -> FinishReason | None:
        if self._is_cancelled():
            return "cancelled"
        return "length" if self._tokens_left() <= 0 else None

    def _tokens_left(self) -> int:
        """How many more tokens may be drawn. The token limit counts only the tokens after `resume_ids`."""
        limit = self._control.sampling.max_tokens
        allowed = self._context_room if limit is None else len(self._request.resume_ids) + limit
        return min(allowed, self._context_room) - len(self._ids)
