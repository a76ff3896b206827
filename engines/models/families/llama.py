"""Llama and the families that differ from it in little."""

from dataclasses import replace

from chatui.engines.models.config import Config
from chatui.engines.models.families.common import Family, attention, biases, decoder, layer_count, layer_types, mlp
from chatui.engines.models.families.rope_settings import SLIDING
from chatui.engines.models.specs import Architecture


def llama(config: Config) -> Architecture:
    return decoder(config, attention(config, **biases(config)), mlp(config, bias=config.flag("mlp_bias")))


def mistral(config: Config) -> Architecture:
    if config.get("layer_types"):
        return decoder(config, [attention(config, kind) for kind in layer_types(config, lambda _: True)])
    return decoder(config, attention(config, SLIDING))


def phi3(config: Config) -> Architecture:
    return decoder(config, attention(config, SLIDING, partial=True))


def smollm3(config: Config) -> Architecture:
    count, interval = layer_count(config), config.count("no_rope_layer_interval", 4)
    rotates = config.items("no_rope_layers", [(index + 1) % interval for index in range(count)], count)
    slides = config.flag("use_sliding_window")
    config.get("sliding_window")
    kinds = layer_types(config, lambda index: slides and not rotates[index])
    mixers = [attention(config, kind, **biases(config)) for kind in kinds]
    mixers = [mixer if rotated else replace(mixer, rope=None) for mixer, rotated in zip(mixers, rotates, strict=True)]
    return decoder(config, mixers, mlp(config, bias=config.flag("mlp_bias")))


def granite(config: Config) -> Architecture:
    return decoder(
        config,
        attention(config, scale=config.number("attention_multiplier", 1.0), **biases(config)),
        mlp(config, bias=config.flag("mlp_bias")),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


def olmo2(config: Config) -> Architecture:
    return decoder(config, attention(config, qk_norm="projection", **biases(config)), norms="after")


def olmo3(config: Config) -> Architecture:
    kinds, theta = layer_types(config, lambda index: index % 4 != 3), config.number("rope_theta")
    mixers = [attention(config, kind, local_theta=theta, qk_norm="projection", **biases(config)) for kind in kinds]
    return decoder(config, mixers, norms="after")


def bitnet(config: Config) -> Architecture:
    return decoder(config, attention(config, sub_norm=True, **biases(config)), mlp(config, sub_norm=True))


_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_SMALL_EPSILON = {"rms_norm_eps": 1e-5}
_SMOLLM3 = {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True}
FAMILIES = {
    # Llama 3 is known by the markers in its vocabulary; the models before it speak as Mistral does.
    "llama": Family(llama, "mistral"),
    "mistral": Family(mistral, "mistral", _MISTRAL),
    "ministral3": Family(mistral, "mistral", _MISTRAL | _SMALL_EPSILON | {"head_dim": 128, "sliding_window": None}),
    "phi3": Family(phi3, "phi3", _SMALL_EPSILON | {"max_position_embeddings": 4096}),
    "smollm3": Family(smollm3, "chatml", _SMOLLM3),
    "granite": Family(granite, "granite"),
    "olmo2": Family(olmo2, "olmo", _SMALL_EPSILON),
    "olmo3": Family(olmo3, "chatml", _SMALL_EPSILON | {"rope_theta": 5e5, "sliding_window": 4096}),
    "bitnet": Family(
        bitnet, "bitnet", _SMALL_EPSILON | {"num_key_value_heads": 5, "rope_theta": 5e5, "hidden_act": "relu2"}
    ),
}
