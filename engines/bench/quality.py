"""How far a quantized model's predictions are from those of full precision, on text that calibration never sees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

import numpy as np

from chatui.engines.bench.contenders import Feedable
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.text.tokenizer import Tokenizer
from chatui.kernels.layouts import Floats

ROWS_AT_ONCE = 120


@dataclass(frozen=True)
class Quality:
    tokens: int
    mean_kl: float
    same_top_token: float


def asset_tokens(tokenizer: Tokenizer, name: str) -> list[int]:
    return tokenizer.encode(resources.files("chatui.assets").joinpath(name).read_text(encoding="utf-8"))


def evaluation_tokens(tokenizer: Tokenizer, context: int) -> list[int]:
    return (tokenizer.start_ids + asset_tokens(tokenizer, "evaluation.txt"))[:context]


def log_probabilities(engine: Feedable, ids: Sequence[int], monitor: Monitor, depth: int = 0) -> Iterator[Floats]:
    """Of the token after each of `ids`, from position `depth` on."""
    engine.rewind(0)
    for start in range(0, depth, engine.chunk_tokens):
        monitor.report(Progress("Comparing predictions", start, len(ids), "tokens"))
        engine.feed(ids[start : min(start + engine.chunk_tokens, depth)], "none")
    for start in range(depth, len(ids), ROWS_AT_ONCE):
        monitor.report(Progress("Comparing predictions", start, len(ids), "tokens"))
        logits = engine.feed(ids[start : start + ROWS_AT_ONCE], "all")
        shifted = logits - logits.max(axis=1, keepdims=True)
        yield shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def compare(truth: Sequence[Floats], engine: Feedable, ids: Sequence[int], monitor: Monitor, depth: int = 0) -> Quality:
    """`truth` is `log_probabilities` of the full-precision model."""
    divergence, agreements = 0.0, 0
    for expected, found in zip(truth, log_probabilities(engine, ids, monitor, depth), strict=True):
        divergence += float((np.exp(expected) * (expected - found)).sum(dtype=np.float64))
        agreements += int((expected.argmax(axis=1) == found.argmax(axis=1)).sum())
    count = len(ids) - depth
    return Quality(count, divergence / count, agreements / count)
