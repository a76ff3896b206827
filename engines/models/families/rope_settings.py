"""From a config's `rope_parameters`, or its older `rope_theta` and `rope_scaling`, to a `Rope`."""

import math
from typing import Any

import numpy as np
from msgspec import Struct

from chatui.engines.models.config import ModelConfig
from chatui.engines.models.rope import Rope, base_frequencies, interpolated, llama3_ramp, yarn_ramp
from chatui.kernels.layouts import Floats

FULL, SLIDING = "full_attention", "sliding_attention"
_KINDS = ("default", "linear", "proportional", "llama3", "yarn", "longrope")
_ORIGINAL = "original_max_position_embeddings"
# M-RoPE's axes all hold the same position for text; `finetuned` is a note in old YaRN configs.
_HARMLESS = {"mrope_section", "mrope_interleaved", "finetuned", "max_position_embeddings", "factor", _ORIGINAL}


class RopeOptions(Struct, frozen=True, kw_only=True):
    """What a family's RoPE does beyond Llama's."""

    local_theta: float | None = None
    """The sliding-window layers use this base and no scaling, unless the config has parameters for them."""
    allows_partial: bool = False
    """Whether `partial_rotary_factor` may limit the rotation to the start of each head."""
    longrope_aliases: tuple[str, ...] = ()
    """Other values of `rope_type` that mean LongRoPE."""
    scales_queries: bool = False
    """Whether `llama_4_scaling_beta` applies."""


PLAIN_ROPE = RopeOptions()


def read_rope(config: ModelConfig, head_size: int, layer_type: str, options: RopeOptions) -> Rope:
    settings = config.with_values(_settings(config, layer_type, options.local_theta))
    kind = str(settings.get("rope_type", settings.get("type", "default")))
    if kind in options.longrope_aliases:
        kind = "longrope"
    if kind == "mrope":
        kind = "default"
    settings.allow_unused("type")  # Configs that transformers has saved again may have both.
    theta = settings.number("rope_theta", 10000.0)
    settings.require(theta > 1, "rope_theta", "more than 1")
    size = _rotary_size(settings, kind, head_size)
    if size != head_size and not options.allows_partial:
        config.refuse("RoPE option", "partial_rotary_factor")
    context = config.count("max_position_embeddings", 2048)
    original = config.count(_ORIGINAL, settings.count(_ORIGINAL, context))
    if kind not in _KINDS:
        config.refuse("RoPE type", kind)
        return Rope(frequencies=())

    frequencies = base_frequencies(size, theta)
    if settings.get("divisors"):  # GGUF files state their scaling as a divisor for each frequency.
        frequencies = _divided(frequencies, settings, "divisors")
    attention_factor, long_frequencies = 1.0, []
    if kind in ("linear", "proportional"):
        frequencies /= settings.number("factor", 1.0)
        if kind == "proportional":  # The frequencies span the whole head, but only the highest ones rotate.
            frequencies[int(settings.number("partial_rotary_factor", 1.0) * head_size // 2) :] = 0
    elif kind == "llama3":
        low, high = settings.number("low_freq_factor", 1.0), settings.number("high_freq_factor", 4.0)
        ramp = llama3_ramp(frequencies, original, low, high)
        frequencies = interpolated(frequencies, ramp, settings.number("factor"))
    elif kind == "yarn":
        factor = settings.number("factor", context / original)
        betas = settings.number("beta_fast", 0) or 32, settings.number("beta_slow", 0) or 1
        ramp = yarn_ramp(size, theta, original, betas, settings.flag("truncate", True))
        frequencies, attention_factor = interpolated(frequencies, ramp, factor), _yarn_factor(settings, factor)
    elif kind == "longrope":
        growth = max(0, math.log(settings.number("factor", context / original))) / math.log(max(original, 2))
        attention_factor = settings.number("attention_factor", math.sqrt(1 + growth))
        long_frequencies = _divided(frequencies, settings, "long_factor").tolist()
        frequencies = _divided(frequencies, settings, "short_factor")

    query_scaling_beta = settings.number("llama_4_scaling_beta", 0) if options.scales_queries else 0
    for key in sorted(set(settings.unread()) - _HARMLESS):
        config.refuse("RoPE option", key)
    return Rope(
        frequencies=tuple(frequencies.tolist()),
        attention_factor=attention_factor,
        original_context=original,
        long_frequencies=tuple(long_frequencies),
        query_scaling_beta=query_scaling_beta,
    )


def _settings(config: ModelConfig, layer_type: str, local_theta: float | None) -> dict[str, Any]:
    """The RoPE settings of one type of layer, from wherever the config keeps them."""
    shared = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    parameters, scaling = config.section("rope_parameters"), dict(config.section("rope_scaling").values)
    is_local = layer_type == SLIDING and local_theta is not None
    if is_local:
        shared["rope_theta"], scaling = local_theta, {}
    if FULL in parameters.values or SLIDING in parameters.values:
        return {**shared, **parameters.section(layer_type).values, **scaling}
    return shared if is_local else {**shared, **(scaling or parameters.values)}


def _rotary_size(settings: ModelConfig, kind: str, head_size: int) -> int:
    key, wanted = "partial_rotary_factor", "an even part of a head"
    fraction = settings.number(key, 1.0)
    settings.require(fraction <= 1, key, wanted)
    # The 1e-6 keeps a fraction such as 1/3 from rounding down a whole element.
    size = head_size if kind == "proportional" else int(head_size * fraction + 1e-6)
    settings.require(size > 0, key, wanted)
    settings.require(size % 2 == 0, key, wanted)
    return size


def _divided(frequencies: Floats, settings: ModelConfig, key: str) -> Floats:
    divisors = np.array(settings.numbers(key, len(frequencies)), np.float32)
    return (frequencies / divisors).astype(np.float32)


def _yarn_factor(settings: ModelConfig, factor: float) -> float:
    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * max(0, math.log(factor))

    own, all_dim = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    return settings.number("attention_factor", mscale(own) / mscale(all_dim) if own and all_dim else mscale(1))
