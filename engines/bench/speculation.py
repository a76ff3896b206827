"""What speculation gains where a reply repeats its prompt, and what it costs where it does not."""

from dataclasses import dataclass, replace
from functools import partial

from chatui.engines.bench.rounds import Spread, in_turns
from chatui.engines.core.events import Reply
from chatui.engines.core.messages import Control, Message, Request
from chatui.engines.core.model import Model
from chatui.engines.core.progress import Monitor

CODE = '''def summarize(records, minimum=0):
    """Return the count, mean and range of the records above a minimum."""
    kept = [record for record in records if record.value > minimum]
    if not kept:
        raise ValueError("no record is above the minimum")
    total = sum(record.value for record in kept)
    lowest = min(record.value for record in kept)
    highest = max(record.value for record in kept)
    return {
        "count": len(kept),
        "mean": total / len(kept),
        "range": highest - lowest,
    }
'''
# The prose is sampled: a small model's greedy text runs in circles, which would flatter speculation.
TASKS = {
    "code": (f"Repeat this code exactly, but rename `kept` to `chosen`:\n\n```python\n{CODE}```", 0.0),
    "prose": ("Write a long story about a lighthouse keeper who finds a map.", 0.7),
}
MAX_TOKENS = 160


@dataclass(frozen=True)
class Speculation:
    tokens: int
    plain_tokens_per_s: Spread
    speculating_tokens_per_s: Spread
    ratio: Spread
    same_reply: bool


def measure_speculation(model: Model, rounds: int, monitor: Monitor) -> dict[str, Speculation]:
    """Times the whole generation loop, sampler and text included."""
    return {task: _measure(model, task, rounds, monitor) for task in TASKS}


def _measure(model: Model, task: str, rounds: int, monitor: Monitor) -> Speculation:
    prompt, temperature = TASKS[task]
    sampling = replace(model.defaults, temperature=temperature, seed=1, max_tokens=MAX_TOKENS)
    replies: set[tuple[int, ...]] = set()

    def tokens_per_s(speculate: bool) -> float:
        request = Request(messages=(Message("user", prompt),), speculate=speculate)
        reply = next(event for event in model.generate(request, Control(sampling)) if isinstance(event, Reply))
        replies.add(reply.token_ids)
        return max(len(reply.token_ids), 1) / reply.decode_s

    rivals = {"off": partial(tokens_per_s, False), "on": partial(tokens_per_s, True)}
    off, on = in_turns(f"Timing speculation on {task}", rivals, rounds, monitor).values()
    return Speculation(
        max(map(len, replies)), Spread.of(off), Spread.of(on), Spread.of_ratios(on, off), len(replies) == 1
    )
