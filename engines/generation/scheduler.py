"""The scheduler: chooses the tokens of each step, finds memory for them, runs the step and hands back the logits."""

from collections.abc import Sequence

from msgspec import Struct

from chatui.engines.core.contract import BatchEngine, CachedSequence, Feed
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.messages import GUEST
from chatui.engines.core.pictures import PictureSpan, bidirectional_at
from chatui.engines.generation.prefix_cache import PrefixCache, may_share
from chatui.engines.generation.saved_states import common_length
from chatui.engines.generation.step_costs import StepCosts
from chatui.engines.generation.top_k import Floats

MIN_SHARED_TOKENS = 16
"""A shorter common start is not worth waiting for."""
# While replies stream, a step takes this share of a whole chunk, so that a long prompt slows them but never stops them.
MIXED_STEP_SHARE = 1 / 8
MIN_MIXED_PROMPT_TOKENS = 20


class ScheduledSequence(Struct, eq=False):
    """It says what it wants cached, and the scheduler catches up. That also covers a cache that was taken away."""

    ids: list[int]
    owner: str
    prompt_length: int
    outputs: int = 1
    """For how many of the last ids it wants logits: one, and one for each drafted token. 0 once it has them."""
    cached: CachedSequence | None = None
    logits: Floats | None = None
    error: Exception | None = None
    follows: "tuple[ScheduledSequence, int] | None" = None
    """Another that is reading the same start, and the length at which this one will fork from it."""
    lacks_memory: bool = False
    pictures: Sequence[PictureSpan] = ()

    @property
    def computed(self) -> int:
        return len(self.cached.ids) if self.cached else 0

    @property
    def pending(self) -> int:
        return len(self.ids) - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.pending == self.outputs


class Scheduler:
    """Older sequences come first. When memory is short the youngest waits, and gives up its cache if it must."""

    def __init__(self, engine: BatchEngine, prefix_cache: PrefixCache) -> None:
        self.engine, self._prefix_cache = engine, prefix_cache
        self._sequences: list[ScheduledSequence] = []
        self._preempted: set[ScheduledSequence] = set()
        self.costs = StepCosts()

    def add(self, ids: Sequence[int], owner: str = "", pictures: Sequence[PictureSpan] = ()) -> ScheduledSequence:
        if owner != GUEST:
            self._prefix_cache.recall(ids[:-1])
        self.costs.remeasure()
        self._sequences.append(ScheduledSequence(list(ids), owner, prompt_length=len(ids), pictures=pictures))
        return self._sequences[-1]

    def admit(self, sequence: ScheduledSequence) -> bool:
        """Give it the longest cached prefix. False while another computes a longer one, or until memory is freed."""
        if sequence.cached:
            return True
        if sequence in self._preempted:
            return False
        shareable, long_rope = sequence.ids[: -sequence.outputs], self._needs_long_rope(sequence)
        sequence.follows = self._leader(shareable, long_rope, sequence.owner)
        if sequence.follows:
            return False
        sequence.cached = self._prefix_cache.acquire(shareable, long_rope, sequence.owner)
        sequence.cached.prompt_length, sequence.cached.pictures = sequence.prompt_length, sequence.pictures
        return True

    def reject_drafts(self, sequence: ScheduledSequence, keep: int) -> None:
        """After a step with drafts: forget all but its first `keep` tokens."""
        del sequence.ids[keep:]
        if sequence.cached:
            self.engine.truncate(sequence.cached, keep)

    def extend(self, sequence: ScheduledSequence, ids: Sequence[int]) -> None:
        """Append a token and its drafts, and ask for the logits of each. Short of memory, it drops the drafts."""
        sequence.ids += ids
        sequence.outputs, sequence.logits = len(ids), None
        if sequence.cached and sequence.cached.long_rope != self._needs_long_rope(sequence):
            self._release(sequence)

    def draft_room(self, length: int) -> int:
        """How many drafts may follow `length` tokens. Sequences share the cheap rows, and stop at LongRoPE's switch."""
        room = (self.engine.draft_tokens + 1) // len(self._sequences) - 1
        before_switch = self.engine.long_rope_after - length
        return min(room, before_switch) if before_switch >= 0 else room

    def remove(self, sequence: ScheduledSequence) -> None:
        if sequence in self._sequences:
            self._sequences.remove(sequence)
            self._preempted.clear()  # There may be room now.
            self._release(sequence)

    def step(self) -> None:
        ready = [sequence for sequence in self._sequences if sequence.outputs and self.admit(sequence)]
        counts = self._choose_tokens(ready)
        chosen = [sequence for sequence in ready if sequence in counts and self._reserve(sequence, counts)]
        if not chosen:
            return
        feeds = [_feed(sequence, counts[sequence]) for sequence in chosen]
        began = self.costs.clock()
        try:
            results = self.engine.step(feeds)
        except BaseException as error:
            for sequence, feed in zip(chosen, feeds, strict=True):
                self._prefix_cache.discard(feed.sequence)  # It may be half written.
                sequence.cached = None
            if not isinstance(error, Exception):
                raise
            for sequence in chosen:
                self._fail(sequence, error)
            return
        if all(feed.outputs == len(feed.ids) for feed in feeds):
            self.costs.record(len(feeds), sum(feed.outputs - 1 for feed in feeds), self.costs.clock() - began)
        for sequence, feed, logits in zip(chosen, feeds, results, strict=True):
            if feed.outputs:
                sequence.outputs, sequence.logits = 0, logits

    def _choose_tokens(self, ready: list[ScheduledSequence]) -> dict[ScheduledSequence, int]:
        """Decoding comes first. Half of the rest goes to the oldest prompt, and what remains to the shortest ones."""
        engine = self.engine
        counts: dict[ScheduledSequence, int] = {}
        outputs_left = max(engine.draft_tokens + 1, engine.info.parallel)
        prompts = []
        for sequence in ready:
            if sequence.outputs > outputs_left:  # The others drafted before it joined.
                continue
            outputs_left -= sequence.outputs
            if sequence.is_decoding:
                counts[sequence] = sequence.pending
            else:
                prompts.append(sequence)
        if not prompts:
            return counts
        for sequence in prompts:
            if picture := bidirectional_at(sequence.pictures, sequence.computed):
                return {sequence: picture.positions[-1] + 1 - sequence.computed}  # It may fill a step.
        room = engine.chunk_tokens - sum(counts.values())
        if counts:
            room = min(room, max(int(engine.chunk_tokens * MIXED_STEP_SHARE), MIN_MIXED_PROMPT_TOKENS))
        wanted = {sequence: self._next_stop(sequence) - sequence.computed for sequence in prompts}
        shares = [(prompts[0], room // 2), *((prompt, room) for prompt in sorted(prompts, key=wanted.__getitem__))]
        for sequence, share in shares:
            if (count := min(share, room, wanted[sequence] - counts.get(sequence, 0))) > 0:
                counts[sequence] = counts.get(sequence, 0) + count
                room -= count
        for sequence in prompts:
            # Its outputs must come from one step.
            if 0 < sequence.pending - counts.get(sequence, 0) < sequence.outputs:
                counts[sequence] = sequence.pending - sequence.outputs
        return counts

    def _next_stop(self, sequence: ScheduledSequence) -> int:
        """A chunk ends where a snapshot is due, where another sequence forks, or before a bidirectional picture."""
        stops = [len(sequence.ids), sequence.prompt_length - self.engine.prompt_tail]
        stops += [other.follows[1] for other in self._sequences if other.follows and other.follows[0] is sequence]
        stops += [picture.positions[0] for picture in sequence.pictures if picture.bidirectional != "none"]
        return min(stop for stop in stops if stop > sequence.computed)

    def _leader(self, ids: list[int], long_rope: bool, owner: str) -> tuple[ScheduledSequence, int] | None:
        """The sequence that is about to compute the longest start of `ids`, if that clearly beats the cache."""
        leaders = [
            (other, shared)
            for other in self._sequences
            if other.cached
            and other.cached.long_rope == long_rope
            and may_share(other.owner, owner)
            and not other.lacks_memory
            and (shared := common_length(other.ids[: other.prompt_length], ids)) > other.computed
        ]
        if not leaders:
            return None
        best = max(leaders, key=lambda leader: leader[1])
        return best if best[1] >= self._prefix_cache.reusable(ids, long_rope, owner) + MIN_SHARED_TOKENS else None

    def _reserve(self, sequence: ScheduledSequence, counts: dict[ScheduledSequence, int]) -> bool:
        if not sequence.cached:  # An older one has just taken its memory.
            return False
        drafts = sequence.outputs - 1 if counts[sequence] == sequence.pending else 0
        if drafts:
            if self.engine.reserve(sequence.cached, counts[sequence], drafts):
                sequence.lacks_memory = False
                return True
            del sequence.ids[-drafts:]  # They are not worth an eviction.
            sequence.outputs, counts[sequence] = 1, counts[sequence] - drafts
        count = counts[sequence]
        while not self.engine.reserve(sequence.cached, count):
            if self._prefix_cache.evict() or self._preempt_after(sequence):
                continue
            if sequence is self._sequences[0]:
                self._fail(sequence, self._out_of_memory(sequence.computed + count))
            sequence.lacks_memory = True
            return False
        sequence.lacks_memory = False
        return True

    def _preempt_after(self, sequence: ScheduledSequence) -> bool:
        """Take the cache of the youngest sequence after this one. It computes that again later."""
        for younger in reversed(self._sequences[self._sequences.index(sequence) + 1 :]):
            if younger.computed:
                self._release(younger)
                self._preempted.add(younger)
                younger.lacks_memory = True
                return True
        return False

    def _release(self, sequence: ScheduledSequence) -> None:
        cached, sequence.cached = sequence.cached, None
        if cached:
            cached.pictures = ()  # Their embeddings need not stay as long as the prefix does.
            self._prefix_cache.release(cached)

    def _fail(self, sequence: ScheduledSequence, error: Exception) -> None:
        sequence.error = error
        self.remove(sequence)

    def _needs_long_rope(self, sequence: ScheduledSequence) -> bool:
        return len(sequence.ids) > self.engine.long_rope_after

    def _out_of_memory(self, length: int) -> ChatuiError:
        info = self.engine.info
        smaller = "--quant int4" if info.kv_cache == "int8" else "--kv-cache int8 or --quant int4"
        return ChatuiError(
            f"{info.device} has no memory left for the KV cache at {length:,} tokens. Close other programs that use it "
            f"and try again, start a new chat, or load the model with {smaller}."
        )


def _feed(sequence: ScheduledSequence, count: int) -> Feed:
    assert sequence.cached
    start = sequence.computed
    outputs = sequence.outputs if count == sequence.pending else 0
    return Feed(sequence.cached, sequence.ids[start : start + count], outputs)
