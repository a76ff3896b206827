"""SmolLM3: Llama in which every few layers go without RoPE (NoPE)."""

from msgspec.structs import replace

from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, biases, decoder, layer_count, layer_types, mlp
from chatui.engines.models.families.family import Family, GgufMapping
from chatui.engines.models.specs import Architecture


def _describe(config: ModelConfig) -> Architecture:
    count, interval = layer_count(config), config.count("no_rope_layer_interval", 4)
    # Despite its name, `no_rope_layers` is true for the layers that do have RoPE.
    has_rope = config.items("no_rope_layers", [(index + 1) % interval != 0 for index in range(count)], count)
    slides = config.flag("use_sliding_window")
    config.allow_unused("sliding_window")  # Only sliding layers read it, and there may be none.
    blocks = []
    for index, kind in enumerate(layer_types(config, lambda index: slides and not has_rope[index])):
        block = attention(config, kind, **biases(config))
        blocks.append(block if has_rope[index] else replace(block, rope=None))
    return decoder(config, blocks, mlp(config, bias=config.flag("mlp_bias")))


SMOLLM3 = Family(
    model_type="smollm3",
    describe=_describe,
    template="chatml",
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    gguf=GgufMapping("smollm3", permutes_qk=True),
)
