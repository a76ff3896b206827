"""Chooses each step's drafts: from which drafter, and how many give the most tokens for the time that they take.

Costs are in plain steps, and a yield is the tokens expected for such a cost, over those of plain decoding.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice
from operator import mul

from msgspec import Struct, field

from chatui.engines.core.contract import BatchEngine, MultiTokenPredictor
from chatui.engines.generation.drafters.draft_model import DraftModel
from chatui.engines.generation.drafters.mtp import MtpDrafter
from chatui.engines.generation.drafters.prompt_lookup import PromptLookup
from chatui.engines.generation.drafters.protocol import Choose, Draft, Drafter
from chatui.engines.generation.drafters.track_record import TrackRecord
from chatui.engines.generation.scheduler import ScheduledSequence
from chatui.engines.generation.step_costs import StepCosts

LEAST_YIELD = 1.05  # The estimates are noisy, so a smaller gain is not worth the risk.
TRIAL_SHARE = 0.005
"""Of the decoding time, what a drafter that does not pay may spend on showing that it has begun to."""


class DraftSource(Struct, frozen=True):
    open: Callable[[ScheduledSequence], Drafter]
    record: TrackRecord = field(default_factory=TrackRecord)


def draft_sources(engine: BatchEngine, draft_engine: BatchEngine | None) -> list[DraftSource]:
    """The cheapest first."""
    sources = [DraftSource(lambda sequence: PromptLookup())]
    if draft_engine:
        sources.append(DraftSource(lambda sequence: DraftModel(draft_engine)))
    elif isinstance(engine, MultiTokenPredictor) and engine.has_mtp:
        sources.append(DraftSource(lambda sequence: MtpDrafter(engine, sequence)))
    return sources


class _Running(Struct):
    drafter: Drafter
    record: TrackRecord
    open_drafts: deque[Draft] = field(default_factory=deque)
    """Its latest guesses, sent or not. Each is judged when the reply gets there."""


class Speculator:
    """Serves one reply."""

    def __init__(self, sources: Iterable[DraftSource], sequence: ScheduledSequence, costs: StepCosts) -> None:
        self._running = [_Running(source.open(sequence), source.record) for source in sources]
        self._ids = [max(token, 0) for token in sequence.ids]  # No drafter sees a picture.
        self._costs = costs
        self._room = 0
        self._step_costs: list[float] = []

    def add(self, token: int) -> None:
        self._ids.append(token)
        for running in self._running:
            if running.open_drafts:
                draft = running.open_drafts.popleft()
                running.record.add_outcome(draft.confidence, draft.token == token)
                if draft.token != token:
                    running.open_drafts.clear()

    def propose(self, room: int, choose: Choose) -> list[int]:
        plain_seconds = self._costs.plain_seconds
        if room < 1 or plain_seconds is None:
            return []
        self._room, self._step_costs = self._costs.longest_trial(room), []
        best: list[Draft] = []
        best_yield = LEAST_YIELD
        for running in self._running:
            guesses = islice(running.drafter.drafts(self._ids, choose), self._room)
            if running.drafter.is_free:
                drafts, each = list(guesses), 0.0
            else:
                each = running.record.seconds_per_draft / plain_seconds
                drafts = self._draft_while_it_pays(guesses, running.record, plain_seconds, best_yield)
            if not drafts:
                continue
            running.open_drafts = deque(drafts)
            yields = self._yields([running.record.chance(draft.confidence) for draft in drafts], each, len(drafts))
            count = max(range(len(yields)), key=yields.__getitem__)
            if yields[count] > best_yield * yields[0]:  # The drafting time is gone, whatever is sent.
                best, best_yield = drafts[:count], yields[count]
        return [draft.token for draft in best]

    def close(self) -> None:
        for running in self._running:
            running.drafter.close()

    def _draft_while_it_pays(
        self, guesses: Iterator[Draft], record: TrackRecord, plain_seconds: float, to_beat: float
    ) -> list[Draft]:
        clock, each = self._costs.clock, record.seconds_per_draft / plain_seconds
        is_trial = max(self._yields([record.acceptance] * self._room, each, 0)) <= to_beat
        if is_trial:
            record.trial_seconds += TRIAL_SHARE * plain_seconds
            if record.trial_seconds < 0:
                return []
        drafts: list[Draft] = []
        chances: list[float] = []
        began = last = clock()
        for draft in guesses:
            record.add_time((now := clock()) - last)
            last = now
            drafts.append(draft)
            chances.append(record.chance(draft.confidence))
            yields = self._yields([*chances, *[record.acceptance] * (self._room - len(drafts))], each, len(drafts))
            if is_trial or max(yields[len(drafts) + 1 :], default=0) <= max(yields[: len(drafts) + 1]):
                break
        if is_trial:
            record.trial_seconds -= last - began
        return drafts

    def _yields(self, chances: Sequence[float], each: float, made: int) -> list[float]:
        """Of sending 0, 1, … drafts, which cost `each` to make. The first `made` are paid for in any case."""
        self._step_costs = self._step_costs or self._costs.relative(self._room)
        accepted = accumulate(chain([0.0], accumulate(chances, mul)))
        return [
            (1 + tokens / self._costs.sequences) / (self._step_costs[count] + each * max(count, made))
            for count, tokens in enumerate(accepted)
        ]
