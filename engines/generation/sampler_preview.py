"""What the sampler would do with a few recorded candidates. Free of numpy, so that a screen can import it."""

import math
from collections.abc import Sequence

from chatui.engines.core.options import Sampling

GREEDY_BELOW = 1e-6


def kept_probabilities(top_logprobs: Sequence[tuple[int, float]], sampling: Sampling) -> list[float]:
    """The probability of each candidate, likeliest first, under temperature, top-k, top-p and min-p; 0 if it is cut.

    The rest of the vocabulary is not recorded. It is taken as tokens as likely as the last candidate, which is exact
    at temperature 1 or when top-k keeps only candidates, and otherwise an estimate.
    """
    if not top_logprobs:
        return []
    if sampling.temperature < GREEDY_BELOW:
        return [1.0] + [0.0] * (len(top_logprobs) - 1)
    logprobs = [logprob for _, logprob in top_logprobs]
    weights = [math.exp((logprob - logprobs[0]) / sampling.temperature) for logprob in logprobs]
    others = max(1 - sum(map(math.exp, logprobs)), 0) / max(math.exp(logprobs[-1]), 1e-30)
    if sampling.top_k:
        others = min(others, max(sampling.top_k - len(weights), 0))
    rest = others * weights[-1]
    allowed = weights[: sampling.top_k or None]
    mass = sampling.top_p * (sum(allowed) + rest)
    chosen = allowed[:1]
    for weight in allowed[1:]:
        if sum(chosen) >= mass or weight < sampling.min_p:
            break
        chosen.append(weight)
    total = max(sum(chosen), mass) if len(chosen) == len(weights) else sum(chosen)
    return [weight / total for weight in chosen] + [0.0] * (len(weights) - len(chosen))
