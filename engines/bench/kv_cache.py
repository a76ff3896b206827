"""What the int8 KV cache changes beside the float cache: its memory, and the predictions deep in a text."""

from dataclasses import dataclass

from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.bench import quality
from chatui.engines.bench.contenders import Feedable
from chatui.engines.core.progress import Monitor
from chatui.engines.text.tokenizer import Tokenizer

FLOAT_CACHE = "float-cache"
DECODE_DEPTH = 8192
KL_DEPTH = 2048
KL_TOKENS = 1024


@dataclass(frozen=True)
class CacheBytes:
    tokens: int
    int8_bytes: int
    float_bytes: int


@dataclass(frozen=True)
class CacheQuality:
    """Each KL is from the same weights in float32, with a float32 cache."""

    depth: int
    int8_cache: quality.Quality
    float_cache: quality.Quality
    added_kl: float


def held_bytes(int8: NativeEngine, floats: NativeEngine) -> CacheBytes:
    """Of the pages that each engine holds now, for the same tokens."""
    assert int8.length == floats.length
    return CacheBytes(int8.length, int8.held_bytes([int8.sequence]), floats.held_bytes([floats.sequence]))


def deep_text(tokenizer: Tokenizer, context: int) -> list[int]:
    """The calibration text fills the depth, so the tokens that are scored come from the evaluation text."""
    scored = quality.asset_tokens(tokenizer, "evaluation.txt")
    filler = quality.asset_tokens(tokenizer, "calibration.txt")
    room = min(KL_DEPTH + KL_TOKENS, context) - len(tokenizer.start_ids)
    return tokenizer.start_ids + (filler + scored)[-room:]


def measure_quality(
    exact: Feedable, int8: Feedable, floats: Feedable, ids: list[int], monitor: Monitor
) -> CacheQuality:
    """The caches are not compared with each other, since any small change also moves the rounding of activations."""
    depth = max(len(ids) - KL_TOKENS, 0)
    truth = list(quality.log_probabilities(exact, ids, monitor, depth))
    with_int8, with_floats = (quality.compare(truth, engine, ids, monitor, depth) for engine in (int8, floats))
    return CacheQuality(depth, with_int8, with_floats, with_int8.mean_kl - with_floats.mean_kl)
