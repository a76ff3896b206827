"""Qwen 2 and 2.5: Llama with biases on the queries, keys and values."""

from msgspec.structs import replace

from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, decoder, layer_types
from chatui.engines.models.families.family import Family, GgufMapping, Multimodal
from chatui.engines.models.families.rope_settings import FULL
from chatui.engines.models.specs import Architecture


def _describe(config: ModelConfig) -> Architecture:
    return decoder(config, [attention(config, kind, qkv_bias=True) for kind in qwen_layer_types(config)])


def qwen_window(config: ModelConfig) -> int:
    """0 unless `use_sliding_window` switches it on."""
    window = config.count("sliding_window", 0)
    return window if config.flag("use_sliding_window") else 0


def qwen_layer_types(config: ModelConfig) -> list[str]:
    """With a window, the layers from `max_window_layers` on use it."""
    window, first = qwen_window(config), config.count("max_window_layers", 0)
    return [kind if window else FULL for kind in layer_types(config, lambda index: index >= first)]


QWEN2 = Family(
    model_type="qwen2",
    describe=_describe,
    template="chatml",
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    gguf=GgufMapping("qwen2"),
)
QWEN2_5_VL = replace(
    QWEN2,
    model_type="qwen2_5_vl_text",
    defaults={
        **QWEN2.defaults,
        "num_key_value_heads": 8,
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    gguf=GgufMapping("qwen2vl", aliases=("qwen25vl",)),
    multimodal=Multimodal("qwen2_5_vl", "qwen2_5_vl_text", tied=False),
)
