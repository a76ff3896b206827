"""What the families' GGUF mappings share."""

from collections.abc import Callable

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.family import ConfigValues
from chatui.engines.models.families.rope_settings import FULL, SLIDING

_PATTERN_KEY = "attention.sliding_window_pattern"


def has_weight(header: Header, name: str) -> bool:
    return f"{name}.weight" in header.tensors


def weight_size(header: Header, name: str, axis: int) -> int | None:
    tensor = header.tensors.get(f"{name}.weight")
    return tensor.shape[axis] if tensor else None


def mlp_width(header: Header, layer: int) -> int | None:
    """None for a layer without a dense MLP."""
    return weight_size(header, f"blk.{layer}.ffn_down", -1)


def list_layer_types(config: ModelConfig, is_other: Callable[[int], bool], other: str) -> list[str]:
    return [other if is_other(index) else FULL for index in range(config.count("num_hidden_layers"))]


def sliding_layers(config: ModelConfig, default_period: int) -> ConfigValues:
    """`layer_types` from GGUF's pattern: a flag for each layer, or a period whose last layer is full attention."""
    if isinstance(config.get(_PATTERN_KEY), list):
        slides = config.items(_PATTERN_KEY, [], config.count("num_hidden_layers"))
        kinds = list_layer_types(config, lambda index: slides[index], SLIDING)
    else:
        period = config.count(_PATTERN_KEY, default_period) if config.get("sliding_window") else 1
        kinds = list_layer_types(config, lambda index: (index + 1) % period != 0, SLIDING)
    return {"layer_types": kinds, _PATTERN_KEY: None}
