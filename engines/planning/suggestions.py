"""Models to suggest to a newcomer. Their figures are written here, so that suggesting needs no network."""

from dataclasses import dataclass

from chatui.engines.core.options import LoadOptions
from chatui.engines.planning.estimates import choices
from chatui.engines.planning.machine import Machine
from chatui.engines.planning.profile import Profile, Sizes, as_stored

SHOWN = 3
USABLE_TOKENS_PER_S = 3


@dataclass(frozen=True)
class Suggestion:
    """`size` is the bytes to download."""

    name: str
    why: str
    size: int
    format: str
    licence: str
    profile: Profile


def _gguf(repo: str, why: str, size: float, licence: str, parameters: float, read: float, **facts: int) -> Suggestion:
    """`read` is the share of the weights that one token needs."""
    weights = 1.1 * size
    profile = Profile(
        engine="native",
        parameters=int(parameters),
        has_template=True,
        stored_quant="Q4_K_M",
        sizes={"Q4_K_M": as_stored(weights, weights * read)},
        context=facts["context"],
        cache_values=facts["cache"],
        vocabulary=facts["vocabulary"],
        state_bytes=facts.get("state", 0),
    )
    return Suggestion(f"{repo}:Q4_K_M", why, int(size), "GGUF Q4_K_M", licence, profile)


_FLOATS = (1_447_000_000, 724_000_000)
STARTER = Suggestion(
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "small and quick: start here",
    726_000_000,
    "safetensors",
    "apache-2.0",
    Profile(
        engine="native",
        parameters=361_821_120,
        context=8192,
        has_template=True,
        sizes={"none": Sizes(_FLOATS, _FLOATS), "int8": as_stored(384e6, 395e6), "int4": as_stored(227e6, 238e6)},
        cache_values=20480,
        vocabulary=49152,
    ),
)
_QWEN_3_5 = {"context": 262144, "cache": 16384, "vocabulary": 248320, "state": 480_000_000}
# From the least able to the most.
LARGER = (
    _gguf(
        "LiquidAI/LFM2.5-1.2B-Instruct-GGUF", "everyday chat, fast on a CPU", 0.73e9, "lfm1.0", 1.17e9, 1,
        context=128000, cache=6144, vocabulary=65536,
    ),
    _gguf(
        "unsloth/Qwen3-1.7B-GGUF", "a small model that reasons", 1.11e9, "apache-2.0", 1.72e9, 1,
        context=40960, cache=57344, vocabulary=151936,
    ),
    _gguf("unsloth/Qwen3.5-4B-GGUF", "a good all-rounder that reasons", 2.74e9, "apache-2.0", 4.2e9, 1, **_QWEN_3_5),
    _gguf("unsloth/Qwen3.5-9B-GGUF", "strong at code and reasoning", 5.68e9, "apache-2.0", 9e9, 0.9, **_QWEN_3_5),
    _gguf(
        "unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF", "knows much, runs like a 3B", 18.6e9, "apache-2.0", 30.5e9, 0.11,
        context=262144, cache=49152, vocabulary=151936,
    ),
)  # fmt: skip


def suggestions(machine: Machine, options: LoadOptions) -> list[Suggestion]:
    """The starter, then the ablest few that fit with room to spare and answer at reading pace."""

    def suits(suggestion: Suggestion) -> bool:
        estimates = choices(suggestion.profile, machine, options)
        room = 0.9 * (machine.free_bytes + machine.card_bytes)
        return any(one.total <= room and (one.tokens_per_s or 1e9) >= USABLE_TOKENS_PER_S for one in estimates)

    return [STARTER, *list(filter(suits, LARGER))[-SHOWN:]]
