"""The total decode speed of several sequences at once, beside that of one and beside peers."""

import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from chatui.engines.bench.rounds import Spread, in_turns
from chatui.engines.bench.speed import OURS, Speed, Workload, compare
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import Reply, Token
from chatui.engines.core.messages import Control, Message, Request
from chatui.engines.core.model import Model
from chatui.engines.core.progress import Monitor, Progress

ALONE = "one sequence"
Prefixes = Sequence[Sequence[int]]


class ParallelContender(Protocol):
    name: str

    def tokens_per_s(self, prefixes: Prefixes, steps: int) -> float:
        """In total, over `steps` tokens after each prefix. The prefixes' own time does not count."""


class ModelContender:
    """Whole replies: the scheduler, the model's own sampling settings and the text are all timed."""

    name = OURS

    def __init__(self, model: Model) -> None:
        self._model = model

    def tokens_per_s(self, prefixes: Prefixes, steps: int) -> float:
        """Counts from when the last reply has begun, so that all of them run throughout."""
        for _, event in self._model.generate_many(self._requests(prefixes, max_tokens=1)):  # Into the prefix cache.
            if isinstance(event, ChatuiError):
                raise event
        drawn: Counter[int] = Counter()
        times: list[float] = []
        for index, event in self._model.generate_many(self._requests(prefixes, max_tokens=None)):
            if isinstance(event, ChatuiError):
                raise event
            if isinstance(event, Reply):
                break
            if isinstance(event, Token):
                drawn[index] += 1
                if len(drawn) == len(prefixes):
                    times.append(time.perf_counter())
                if len(times) > steps * len(prefixes):
                    return steps * len(prefixes) / (times[-1] - times[0])
        raise ChatuiError("A reply filled the context while it was timed. Raise --context, or lower --depth.")

    def _requests(self, prefixes: Prefixes, max_tokens: int | None) -> list[tuple[Request, Control]]:
        request = Request(messages=(Message("user", "a"),), raw=True, ignore_eos=True, speculate=False)
        sampling = replace(self._model.defaults, max_tokens=max_tokens)
        return [
            (replace(request, resume_ids=tuple(prefix)), Control(replace(sampling, seed=seed)))
            for seed, prefix in enumerate(prefixes)
        ]


def measure_parallel(
    ours: ParallelContender, peers: Sequence[ParallelContender], vocab_size: int, work: Workload, monitor: Monitor
) -> list[Speed]:
    """No two sequences share a prefix, so each has its own KV cache to read."""
    speeds = []
    for depth in work.depths:
        stage = f"Timing {work.parallel} sequences at depth {depth:,}"
        prefixes = [
            random.Random(f"{depth} {number}").choices(range(vocab_size), k=max(depth, 1))
            for number in range(work.parallel)
        ]
        monitor.report(Progress(stage))
        rivals = {ALONE: partial(ours.tokens_per_s, prefixes[:1], work.decode_tokens)}
        for contender in (ours, *peers):
            contender.tokens_per_s(prefixes, 1)  # Lets each one build what it builds lazily.
            rivals[contender.name] = partial(contender.tokens_per_s, prefixes, work.decode_tokens)
        samples = in_turns(stage, rivals, work.rounds, monitor)
        alone = samples.pop(ALONE)
        speed = compare("decode", work.decode_tokens, depth, samples)
        speeds.append(
            replace(
                speed,
                sequences=work.parallel,
                tokens_per_s={ALONE: Spread.of(alone), **speed.tokens_per_s},
                ratios={ALONE: Spread.of_ratios(samples[OURS], alone), **speed.ratios},
            )
        )
    return speeds
