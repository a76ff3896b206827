"""Plain Llama, in pieces. A family names only what it does differently."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from chatui.engines.models.config import Config
from chatui.engines.models.families.rope_settings import FULL, SLIDING, read_rope
from chatui.engines.models.specs import Architecture, AttentionSpec, ExpertsSpec, LayerSpec, MixerSpec, MlpSpec
from chatui.kernels.layouts import ROW_MULTIPLE
from chatui.kernels.ops import Activation

MAX_LAYERS = 1024
MAX_HEAD_SIZE = 512
ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), "gelu"),
    "relu2": "relu2",
}


@dataclass(frozen=True)
class Family:
    describe: Callable[[Config], Architecture]
    template: str
    """The built-in chat template for files that lack their own."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What an absent key means, where that is not what it means for Llama."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Patterns in the family's tensor names, and what the forward pass calls them."""


def layer_count(config: Config) -> int:
    return config.count("num_hidden_layers", most=MAX_LAYERS)


def layer_types(config: Config, is_other: Callable[[int], bool], other: str = SLIDING) -> list[str]:
    """Which layers are full attention and which `other`; `is_other` decides where the config does not list them."""
    count = layer_count(config)
    kinds = config.items("layer_types", [other if is_other(index) else FULL for index in range(count)], count)
    for kind in kinds:
        if kind not in (FULL, other):
            config.lacks(f"{kind} layers in this family")
    return [other if kind == other else FULL for kind in kinds]


def attention(
    config: Config, kind: str = FULL, *, local_theta: float | None = None, partial: bool = False, **changes: Any
) -> AttentionSpec:
    heads = config.count("num_attention_heads")
    kv_heads = changes.pop("kv_heads", None) or config.count("num_key_value_heads", heads)
    size = changes.pop("head_size", None) or config.count("head_dim", config.count("hidden_size") // heads or 1)
    config.require(heads % kv_heads == 0, "num_key_value_heads", f"a divisor of the {heads} heads")
    config.require(size % 2 == 0, "head_dim", "even")
    if size > MAX_HEAD_SIZE:
        config.lacks(f"attention heads wider than {MAX_HEAD_SIZE}")
        size = MAX_HEAD_SIZE
    spec = AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        scale=size**-0.5,
        rope=read_rope(config, size, kind, local_theta=local_theta, partial=partial),
        window=config.count("sliding_window", 0) if kind == SLIDING else 0,
    )
    return replace(spec, **changes)


def biases(config: Config) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), config.flag("attention_bias"))


def mlp(config: Config, **changes: Any) -> MlpSpec:
    return MlpSpec(width=config.count("intermediate_size"), **changes)


def experts(config: Config, chosen_key: str, normalize: bool) -> ExpertsSpec:
    count = config.count("num_experts", config.get("num_local_experts"), most=4096)
    width = config.count("moe_intermediate_size")
    if width % ROW_MULTIPLE or config.count("hidden_size") % ROW_MULTIPLE:
        config.lacks(f"experts whose sizes are not multiples of {ROW_MULTIPLE}")
    return ExpertsSpec(count=count, chosen=config.count(chosen_key, most=count), width=width, normalize=normalize)


def decoder(
    config: Config,
    layers: MixerSpec | Iterable[MixerSpec | LayerSpec],
    every_mlp: MlpSpec | None = None,
    **changes: Any,
) -> Architecture:
    """`layers` is one mixer for all, or an entry for each. A mixer alone is followed by `every_mlp` or a plain MLP."""
    entries = [layers] * layer_count(config) if isinstance(layers, MixerSpec) else list(layers)
    activation = str(config.get("hidden_activation", config.get("hidden_act", "silu")))
    if activation not in ACTIVATIONS:
        config.lacks(f"{activation} activation")
    model = Architecture(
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
    return replace(model, **changes)
