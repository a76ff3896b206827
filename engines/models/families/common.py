"""The parts of a plain Llama, read from a config. A family passes only what it does differently."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec.structs import replace

from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.rope_settings import FULL, PLAIN_ROPE, SLIDING, RopeOptions, read_rope
from chatui.engines.models.specs import Architecture, AttentionSpec, BlockSpec, MixerSpec, MlpSpec, ModuleSpec
from chatui.kernels.ops import MAX_HEAD_SIZE, Activation

MAX_LAYERS = 1024
LINEAR = "linear_attention"
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
    "relu2": "relu2",
}
# For pre-norm, post-norm and both: the norms before and after a layer's first block, then those of its second.
_NORM_NAMES = {
    "before": (("input_layernorm", None), ("post_attention_layernorm", None)),
    "after": ((None, "post_attention_layernorm"), (None, "post_feedforward_layernorm")),
    "around": (
        ("input_layernorm", "post_attention_layernorm"),
        ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    ),
}
# The renames for a family that keeps the names from Llama's first code.
NUMBERED_PROJECTIONS = {r"\.w1\.": ".gate_proj.", r"\.w2\.": ".down_proj.", r"\.w3\.": ".up_proj."}
_OLDER_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR}


def layer_count(config: ModelConfig) -> int:
    return config.count("num_hidden_layers", most=MAX_LAYERS)


def layer_types(config: ModelConfig, is_other: Callable[[int], bool], other: str = SLIDING) -> list[str]:
    """Which layers are full attention and which `other`; `is_other` decides where the config does not list them."""
    defaults = [other if is_other(index) else FULL for index in range(layer_count(config))]
    return known_layer_types(config, config.items("layer_types", defaults, len(defaults)), (FULL, other))


def known_layer_types(config: ModelConfig, listed: list[Any], known: tuple[str, ...]) -> list[str]:
    kinds = [_OLDER_LAYER_TYPES.get(str(kind), kind) for kind in listed]
    for kind in kinds:
        if kind not in known:
            config.refuse("layer type", kind)
    return [kind if kind in known else known[0] for kind in kinds]


def attention(
    config: ModelConfig, kind: str = FULL, rope_options: RopeOptions = PLAIN_ROPE, **changes: Any
) -> AttentionSpec:
    """`changes` are fields of `AttentionSpec`."""
    heads = config.count("num_attention_heads")
    kv_heads = changes.pop("kv_heads", None) or config.count("num_key_value_heads", heads)
    size = changes.pop("head_size", None) or head_size(config)
    config.require(heads % kv_heads == 0, "num_key_value_heads", f"a divisor of the {heads} heads")
    config.require(size % 2 == 0, "head_dim", "even")
    if size > MAX_HEAD_SIZE:
        config.refuse("head size", f"{size} (the limit is {MAX_HEAD_SIZE})")
        size = MAX_HEAD_SIZE
    spec = AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        scale=size**-0.5,
        rope=read_rope(config, size, kind, rope_options),
        window=config.count("sliding_window", 0) if kind == SLIDING else 0,
    )
    return replace(spec, **changes)


def head_size(config: ModelConfig) -> int:
    even_share = config.count("hidden_size") // config.count("num_attention_heads")
    return config.count("head_dim", max(even_share, 1))


def biases(config: ModelConfig) -> dict[str, Any]:
    """The fields of `AttentionSpec` that `attention_bias` sets."""
    has_bias = config.flag("attention_bias")
    return {"qkv_bias": has_bias, "output_bias": has_bias}


def mlp(config: ModelConfig, **changes: Any) -> MlpSpec:
    return MlpSpec(width=config.count("intermediate_size"), **changes)


def activation(config: ModelConfig, name: object) -> Activation:
    if str(name) not in ACTIVATIONS:
        config.refuse("activation", name)
    return ACTIVATIONS.get(str(name), "silu")


def decoder(
    config: ModelConfig,
    layers: MixerSpec | Iterable[MixerSpec | tuple[ModuleSpec | BlockSpec, ...]],
    every_mlp: ModuleSpec | None = None,
    norms: Literal["before", "after", "around"] = "before",
    **changes: Any,
) -> Architecture:
    """`layers` is one mixer for all layers, or an entry for each. `changes` are fields of `Architecture`.

    An entry that is only a mixer is followed by `every_mlp`, or else by a plain MLP. A bare module gets `norms`.
    """

    def blocks(entry: MixerSpec | tuple[ModuleSpec | BlockSpec, ...]) -> tuple[BlockSpec, ...]:
        parts = entry if isinstance(entry, tuple) else (entry, every_mlp or mlp(config))
        return tuple(
            part if isinstance(part, BlockSpec) else BlockSpec(part, *_NORM_NAMES[norms][place])
            for place, part in enumerate(parts)
        )

    entries = [layers] * layer_count(config) if isinstance(layers, MixerSpec) else list(layers)
    arch = Architecture(
        family=config.get("model_type"),
        vocabulary=config.count("vocab_size"),
        hidden=config.count("hidden_size"),
        layer_specs=tuple(map(blocks, entries)),
        max_context=config.count("max_position_embeddings", 2048),
        epsilon=config.number("rms_norm_eps", 1e-6),
        activation=activation(config, config.get("hidden_activation", config.get("hidden_act", "silu"))),
        tied=config.flag("tie_word_embeddings"),
    )
    return replace(arch, **changes)
