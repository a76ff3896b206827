"""Drawing a token from logits: temperature, then top-k, top-p and min-p, in transformers' order."""

import hashlib
import math
import struct

import numpy as np

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import Sampling
from chatui.engines.generation.sampler_preview import GREEDY_BELOW
from chatui.engines.generation.top_k import Floats, Ids, top_k_indices, top_p_threshold

_BLOCK = 256


def keyed_draw(seed: int, position: int) -> float:
    """A uniform number in [0, 1) that depends on nothing else, so that batching and caching cannot change a reply."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def sample(logits: Floats, sampling: Sampling, draw: float) -> int:
    best = _argmax(logits)
    if sampling.temperature < GREEDY_BELOW or sampling.top_k == 1:
        return best
    ids, weights = _candidates(logits, logits[best], sampling)
    index = _index_at(weights, draw)
    return index if ids is None else int(ids[index])


def sample_draft(logits: Floats, sampling: Sampling, draw: float) -> tuple[int, float]:
    """The token that `sample` gives, and its probability. Logits that are not finite give a guess of no worth."""
    best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        return 0, 0.0
    if sampling.temperature < GREEDY_BELOW or sampling.top_k == 1:
        return best, 1 / float(_weights(logits, logits[best], 1).sum())
    ids, weights = _candidates(logits, logits[best], sampling)
    index = _index_at(weights, draw)
    return index if ids is None else int(ids[index]), float(weights[index] / weights.sum())


def logprobs_of(token: int, logits: Floats, count: int) -> tuple[float, tuple[tuple[int, float], ...]]:
    """The token's logprob, and the `count` likeliest tokens with theirs, all from the model's own distribution."""
    ids = top_k_indices(logits, count)
    ranked = sorted(zip(ids.tolist(), logits[ids].tolist(), strict=True), key=lambda pair: -pair[1])[:count]
    peak = ranked[0][1]
    normalizer = peak + math.log(_weights(logits, np.float32(peak), 1).sum())
    top = tuple((index, logit - normalizer) for index, logit in ranked if logit > -math.inf)
    return float(logits[token]) - normalizer, top


def _argmax(logits: Floats) -> int:
    best = int(logits.argmax())  # A NaN counts as the largest value.
    if not math.isfinite(logits[best]):
        raise ChatuiError(
            "The model produced NaN or infinite logits. Try another precision: --no-bf16 or --quant none."
        )
    return best


def _weights(logits: Floats, peak: np.float32, temperature: float) -> Floats:
    """Probabilities scaled so that the largest is 1."""
    weights: Floats = logits - peak
    if temperature != 1:
        weights *= np.float32(1 / temperature)
    return np.exp(weights, out=weights)


def _candidates(logits: Floats, peak: np.float32, sampling: Sampling) -> tuple[Ids | None, Floats]:
    """The tokens that the filters keep (`None` for all), and their weights."""
    ids = None
    if 0 < sampling.top_k < len(logits):
        ids = top_k_indices(logits, sampling.top_k)
    elif sampling.min_p > 0 and sampling.top_p == 1:
        ids = np.flatnonzero(logits >= peak + sampling.temperature * math.log(sampling.min_p))
    weights = _weights(logits if ids is None else logits[ids], peak, sampling.temperature)
    floor = sampling.min_p
    if sampling.top_p < 1:
        floor = max(floor, float(top_p_threshold(weights, sampling.top_p * float(weights.sum()))))
    if floor == 0:
        return ids, weights
    kept = np.flatnonzero(weights >= floor)
    return (kept if ids is None else ids[kept]), weights[kept]


def _index_at(weights: Floats, draw: float) -> int:
    """Invert the cumulative distribution, first by blocks: a running sum over a whole vocabulary is slow."""
    if len(weights) <= 4 * _BLOCK:
        return _search(weights, draw)[0]
    whole = len(weights) // _BLOCK * _BLOCK
    sums = np.append(np.einsum("ij->i", weights[:whole].reshape(-1, _BLOCK)), weights[whole:].sum())
    block, draw = _search(sums, draw)
    return block * _BLOCK + _search(weights[block * _BLOCK : (block + 1) * _BLOCK], draw)[0]


def _search(weights: Floats, draw: float) -> tuple[int, float]:
    """The index that `draw` falls on, and how far into that index's share it falls."""
    ends = weights.cumsum(dtype=np.float64)
    total = float(ends[-1])
    target = min(draw * total, math.nextafter(total, 0))
    index = int(ends.searchsorted(target, side="right"))
    start = float(ends[index - 1]) if index else 0.0
    return index, (target - start) / (float(ends[index]) - start)
