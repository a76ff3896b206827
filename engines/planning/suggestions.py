"""Models to suggest to a newcomer. Their figures are written here, so that suggesting needs no network."""

import dataclasses
from collections.abc import Iterable

from msgspec.structs import replace

from chatui.engines.core.options import LoadOptions
from chatui.engines.planning.estimates import choices
from chatui.engines.planning.machine import Machine
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.profile import K_QUANT_GROWTH, Profile, Sizes, WeightBytes, packed_sizes
from chatui.kernels.cache_spec import CacheSpec

SHOWN = 3
USABLE_TOKENS_PER_S = 3
USABLE_MEMORY_SHARE = 0.9


@dataclasses.dataclass(frozen=True)
class Suggestion:
    name: str
    why: str
    size: int
    """The bytes to download."""
    format: str
    licence: str
    profile: Profile


def _gguf(
    repo: str, why: str, licence: str, shape: Profile, *, size: float, share_read: float = 1, tag: str = "Q4_K_M"
) -> Suggestion:
    """`share_read` is the part of the weights that one token needs."""
    weights = K_QUANT_GROWTH * size
    sizes = {tag: packed_sizes(weights, weights * share_read)}
    profile = replace(shape, engine="native", is_gguf=True, has_template=True, stored_quant=tag, sizes=sizes)
    return Suggestion(f"{repo}:{tag}", why, int(size), f"GGUF {tag}", licence, profile)


def _caches(layers: Iterable[int], heads: int, head_size: int) -> dict[int, CacheSpec]:
    return dict.fromkeys(layers, CacheSpec(heads, head_size))


STARTER = Suggestion(
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "small and quick: start here",
    726_000_000,
    "safetensors",
    "apache-2.0",
    Profile(
        engine="native",
        mlx_type="llama",
        parameters=361_821_120,
        context=8192,
        has_template=True,
        sizes={
            "none": Sizes(WeightBytes(1_447_000_000, 1_468_000_000), WeightBytes(724_000_000, 734_000_000)),
            "int8": Sizes(WeightBytes(384_000_000, 405_000_000), WeightBytes(384_000_000, 395_000_000)),
            "int4": Sizes(WeightBytes(227_000_000, 248_000_000), WeightBytes(227_000_000, 238_000_000)),
        },
        layers=32,
        hidden=960,
        vocabulary=49152,
        caches=_caches(range(32), 5, 64),
    ),
)
_QWEN_3_5 = Profile(
    context=262144, layers=32, vocabulary=248320, caches=_caches(range(3, 32, 4), 4, 256), state_values=13_300_000
)
# From the least able to the most.
LARGER = (
    _gguf(
        "LiquidAI/LFM2.5-1.2B-Instruct-GGUF",
        "everyday chat, fast on a CPU",
        "lfm1.0",
        Profile(
            parameters=1_170_000_000,
            context=128000,
            layers=16,
            hidden=2048,
            vocabulary=65536,
            caches=_caches((2, 5, 8, 10, 12, 14), 8, 64),
        ),
        size=0.73e9,
    ),
    _gguf(
        "unsloth/Qwen3-1.7B-GGUF",
        "a small model that reasons",
        "apache-2.0",
        Profile(
            parameters=1_720_000_000,
            context=40960,
            layers=28,
            hidden=2048,
            vocabulary=151936,
            caches=_caches(range(28), 8, 128),
        ),
        size=1.11e9,
    ),
    _gguf(
        "LiquidAI/LFM2-8B-A1B-GGUF",
        "experts: runs like a 1.5B",
        "lfm1.0",
        Profile(
            parameters=8_340_000_000,
            context=128000,
            layers=24,
            hidden=2048,
            vocabulary=65536,
            caches=_caches((2, 6, 10, 14, 18, 21), 8, 64),
        ),
        size=5.04e9,
        share_read=0.19,
    ),
    _gguf(
        "unsloth/Qwen3.5-4B-GGUF",
        "a good all-rounder that reasons",
        "apache-2.0",
        replace(_QWEN_3_5, parameters=4_200_000_000, hidden=2560),
        size=2.74e9,
    ),
    _gguf(
        "unsloth/Qwen3.5-9B-GGUF",
        "strong at code and reasoning",
        "apache-2.0",
        replace(_QWEN_3_5, parameters=9_000_000_000, hidden=4096),
        size=5.68e9,
        share_read=0.9,
    ),
    _gguf(
        "ggml-org/gpt-oss-20b-GGUF",
        "reasons well, runs like a 4B",
        "apache-2.0",
        Profile(
            parameters=20_900_000_000,
            context=131072,
            layers=24,
            hidden=2880,
            vocabulary=201088,
            caches={layer: CacheSpec(8, 64, window=0 if layer % 2 else 128) for layer in range(24)},
        ),
        size=12.1e9,
        share_read=0.21,
        tag="MXFP4",
    ),
    _gguf(
        "unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF",
        "knows much, runs like a 3B",
        "apache-2.0",
        Profile(
            parameters=30_500_000_000,
            context=262144,
            layers=48,
            hidden=2048,
            vocabulary=151936,
            caches=_caches(range(48), 4, 128),
        ),
        size=18.6e9,
        share_read=0.11,
    ),
    _gguf(
        "unsloth/Qwen3.5-35B-A3B-GGUF",
        "the ablest, runs like a 3B",
        "apache-2.0",
        replace(
            _QWEN_3_5,
            parameters=34_700_000_000,
            layers=40,
            hidden=2048,
            caches=_caches(range(3, 40, 4), 2, 256),
            state_values=16_500_000,
        ),
        size=22.0e9,
        share_read=0.11,
    ),
)


def suggestions(machine: Machine, options: LoadOptions) -> list[Suggestion]:
    """The starter, then the ablest few that fit with room to spare and answer at reading pace."""
    if options.kv_cache == "auto":  # A model that needs the int8 cache for a usual chat has no room to spare.
        options = dataclasses.replace(options, kv_cache="float")
    suitable = [one for one in LARGER if any(map(_is_comfortable, choices(one.profile, machine, options)))]
    return [STARTER, *suitable[-SHOWN:]]


def _is_comfortable(plan: Plan) -> bool:
    all_memory = plan.machine.free_bytes + (plan.machine.gpu_memory or 0)
    speed = plan.tokens_per_s
    has_room = plan.total <= USABLE_MEMORY_SHARE * all_memory
    is_fast_enough = speed is None or speed >= USABLE_TOKENS_PER_S
    return has_room and is_fast_enough
