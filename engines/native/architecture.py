"""A decoder's sizes and options, read from its config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chatui.engines.files import damaged
from chatui.engines.native.rope import KINDS, Rope
from chatui.kernels.ops import Activation

ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "relu2": "relu2"}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocabulary: int
    hidden: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_context: int
    epsilon: float
    rope: Rope
    activation: Activation = "silu"
    tied: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False


def config_obstacles(config: dict[str, Any]) -> list[str]:
    """Every reason why the native engine would not compute what this config describes."""
    if config.get("model_type") != "llama":
        return [f"it has no {config.get('model_type')} architecture"]
    obstacles = []
    if (activation := config.get("hidden_act", "silu")) not in ACTIVATIONS:
        obstacles.append(f"it has no {activation} activation")
    if (kind := _rope_kind(config)) not in KINDS:
        obstacles.append(f"it has no {kind} RoPE")
    if config.get("quantization_config") or config.get("quantization"):
        obstacles.append("the checkpoint is quantized in a format that it does not read")
    if config.get("auto_map"):
        obstacles.append("the model brings its own code")
    return obstacles


def read_architecture(config: dict[str, Any], origin: Path) -> Architecture:
    def number(key: str, default: float | None = None, source: dict[str, Any] = config) -> Any:
        value = default if source.get(key) is None else source[key]
        kinds = (int, float) if isinstance(default, float) else (int,)
        if value is None or type(value) not in kinds or not 0 < value < 1 << 40:
            raise damaged(origin, f"{key} must be a positive number, not {value!r}")
        return value

    hidden, heads, rope = number("hidden_size"), number("num_attention_heads"), _rope_settings(config)
    head_size, kv_heads = number("head_dim", hidden // heads), number("num_key_value_heads", heads)
    if heads % kv_heads or head_size % 2:
        raise damaged(origin, f"{heads} heads of size {head_size} cannot share {kv_heads} KV heads")
    max_context = number("max_position_embeddings", 2048)
    return Architecture(
        vocabulary=number("vocab_size"),
        hidden=hidden,
        mlp_width=number("intermediate_size"),
        layers=number("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_context=max_context,
        epsilon=number("rms_norm_eps", 1e-6),
        rope=Rope(
            size=head_size,
            theta=number("rope_theta", float(number("rope_theta", 10000.0)), rope),
            kind=_rope_kind(config),
            factor=number("factor", 1.0, rope),
            original_context=number("original_max_position_embeddings", max_context, rope),
            low_frequency_factor=number("low_freq_factor", 1.0, rope),
            high_frequency_factor=number("high_freq_factor", 4.0, rope),
        ),
        activation=ACTIVATIONS[config.get("hidden_act", "silu")],
        tied=bool(config.get("tie_word_embeddings")),
        attention_bias=bool(config.get("attention_bias")),
        mlp_bias=bool(config.get("mlp_bias")),
    )


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    settings = config.get("rope_scaling") or config.get("rope_parameters")
    return settings if isinstance(settings, dict) else {}


def _rope_kind(config: dict[str, Any]) -> str:
    settings = _rope_settings(config)
    return str(settings.get("rope_type") or settings.get("type") or "default")
