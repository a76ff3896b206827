"""From the RoPE settings of a config, in their new or their old form, to a `Rope`."""

import math
from typing import Any

import numpy as np

from chatui.engines.models.config import Config
from chatui.engines.models.rope import Rope, llama3_share, plain_frequencies, yarn_share
from chatui.kernels.layouts import Floats

FULL, SLIDING = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"
# Several axes of position are all the same for text; `finetuned` is a note in old YaRN configs.
_HARMLESS = {"mrope_section", "mrope_interleaved", "finetuned", "max_position_embeddings", "factor", _ORIGINAL}


def read_rope(
    config: Config, head_size: int, layer_type: str = FULL, *, local_theta: float | None = None, partial: bool = False
) -> Rope:
    """With `local_theta`, the sliding layers of an old config use that and no scaling.

    `partial` says that the family can rotate only the start of each head.
    """
    settings = config.beside(_settings(config, layer_type, local_theta))
    older_kind = settings.get("type", "default")
    kind = str(settings.get("rope_type", older_kind))
    if config.get("model_type") == "phi3" and kind in ("su", "yarn"):
        kind = "longrope"
    fraction = settings.number("partial_rotary_factor", 1.0)
    size = head_size if kind == "proportional" else int(head_size * min(fraction, 1) + 1e-6)
    theta = settings.number("rope_theta", 10000.0)
    settings.require(theta > 1, "rope_theta", "more than 1")
    settings.require(fraction <= 1 and size > 0 == size % 2, "partial_rotary_factor", "an even part of a head")
    if size != head_size and not partial:
        config.lacks("partial RoPE for this family")
    context = config.count("max_position_embeddings", 2048)
    original = config.count(_ORIGINAL, settings.count(_ORIGINAL, context))
    frequencies = plain_frequencies(size, theta)
    if settings.get("divisors"):  # How GGUF files state their scaling.
        frequencies /= np.array(settings.numbers("divisors", size // 2), np.float32)
    amplitude, long = 1.0, frequencies[:0]
    if kind in ("linear", "proportional"):
        frequencies /= settings.number("factor", 1.0)
        frequencies[int(fraction * head_size // 2) if kind == "proportional" else size :] = 0
    elif kind == "llama3":
        low, high = settings.number("low_freq_factor", 1.0), settings.number("high_freq_factor", 4.0)
        frequencies = _slowed(frequencies, llama3_share(frequencies, original, low, high), settings.number("factor"))
    elif kind == "yarn":
        factor = settings.number("factor", context / original)
        turns = settings.number("beta_fast", 0) or 32, settings.number("beta_slow", 0) or 1
        share = yarn_share(size, theta, original, turns, settings.flag("truncate", True))
        frequencies, amplitude = _slowed(frequencies, share, factor), _yarn_amplitude(settings, factor)
    elif kind == "longrope":
        growth = max(0, math.log(settings.number("factor", context / original))) / math.log(max(original, 2))
        amplitude = settings.number("attention_factor", math.sqrt(1 + growth))
        long = frequencies.copy()
        long /= np.array(settings.numbers("long_factor", size // 2), np.float32)
        frequencies /= np.array(settings.numbers("short_factor", size // 2), np.float32)
    elif kind != "default":
        config.lacks(f"{kind} RoPE")
        return Rope(frequencies=())
    query_growth = settings.number("llama_4_scaling_beta", 0) if config.get("model_type") == "ministral3" else 0
    for key in sorted(set(settings.unread()) - _HARMLESS):
        config.lacks(f"RoPE option {key}")
    return Rope(
        frequencies=tuple(frequencies.tolist()),
        amplitude=amplitude,
        original_context=original,
        long_frequencies=tuple(long.tolist()),
        query_growth=query_growth,
    )


def _settings(config: Config, layer_type: str, local_theta: float | None) -> dict[str, Any]:
    shared = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    parameters, scaling = config.section("rope_parameters"), dict(config.section("rope_scaling").values)
    is_local = layer_type == SLIDING and local_theta is not None
    if is_local:
        shared["rope_theta"], scaling = local_theta, {}
    if FULL in parameters.values or SLIDING in parameters.values:
        return {**shared, **parameters.section(layer_type).values, **scaling}
    return shared if is_local else {**shared, **(scaling or parameters.values)}


def _slowed(frequencies: Floats, share: Floats, factor: float) -> Floats:
    return (frequencies * (1 - share + share / factor)).astype(np.float32)


def _yarn_amplitude(settings: Config, factor: float) -> float:
    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * max(0, math.log(factor))

    own, overall = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    return settings.number("attention_factor", amplitude(own) / amplitude(overall) if own and overall else amplitude(1))
