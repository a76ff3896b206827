"""The parts of a plain Llama, read from a config. A family passes only what it does differently."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.rope_settings import FULL, PLAIN_ROPE, SLIDING, RopeOptions, read_rope
from chatui.engines.models.specs import AnyAttentionSpec, Architecture, AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec
from chatui.kernels.layouts import ROW_MULTIPLE
from chatui.kernels.ops import MAX_HEAD_SIZE, Activation

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
    "relu2": "relu2",
}


def layer_count(config: ModelConfig) -> int:
    return config.count("num_hidden_layers", most=MAX_LAYERS)


def layer_types(config: ModelConfig, is_other: Callable[[int], bool], other: str = SLIDING) -> list[str]:
    """Which layers are full attention and which `other`; `is_other` decides where the config does not list them."""
    count = layer_count(config)
    kinds = config.items("layer_types", [other if is_other(index) else FULL for index in range(count)], count)
    for kind in kinds:
        if kind not in (FULL, other):
            config.refuse("layer type", kind)
    return [other if kind == other else FULL for kind in kinds]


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


def experts(config: ModelConfig, top_k_key: str, *, normalize: bool) -> ExpertsSpec:
    count = config.count("num_experts", config.get("num_local_experts"), most=MAX_EXPERTS)
    width, hidden = config.count("moe_intermediate_size"), config.count("hidden_size")
    if width % ROW_MULTIPLE != 0 or hidden % ROW_MULTIPLE != 0:
        config.refuse("expert size", f"{width} by {hidden} (both must be multiples of {ROW_MULTIPLE})")
    return ExpertsSpec(count=count, top_k=config.count(top_k_key, most=count), width=width, normalize=normalize)


def decoder(
    config: ModelConfig,
    layers: AnyAttentionSpec | Iterable[AnyAttentionSpec | LayerSpec],
    every_mlp: MlpSpec | None = None,
    **changes: Any,
) -> Architecture:
    """`layers` is one attention block for all layers, or an entry for each. `changes` are fields of `Architecture`.

    An entry that is only an attention block is followed by `every_mlp`, or else by a plain MLP.
    """
    entries = [layers] * layer_count(config) if isinstance(layers, AnyAttentionSpec) else list(layers)
    activation = str(config.get("hidden_activation", config.get("hidden_act", "silu")))
    if activation not in ACTIVATIONS:
        config.refuse("activation", activation)
    arch = Architecture(
        family=config.get("model_type"),
        vocabulary=config.count("vocab_size"),
        hidden=config.count("hidden_size"),
        layer_specs=tuple(
            entry if isinstance(entry, LayerSpec) else LayerSpec(entry, every_mlp or mlp(config)) for entry in entries
        ),
        max_context=config.count("max_position_embeddings", 2048),
        epsilon=config.number("rms_norm_eps", 1e-6),
        activation=ACTIVATIONS.get(activation, "silu"),
        tied=config.flag("tie_word_embeddings"),
    )
    return replace(arch, **changes)
