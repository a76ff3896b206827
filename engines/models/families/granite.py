"""Granite: Llama with multipliers on the embedding, the attention scores, the residual branches and the logits."""

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, biases, decoder, mlp
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping
from chatui.engines.models.specs import Architecture


def _describe(config: ModelConfig) -> Architecture:
    return decoder(
        config,
        attention(config, scale=config.number("attention_multiplier", 1.0), **biases(config)),
        mlp(config, bias=config.flag("mlp_bias")),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


def _from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    """llama.cpp takes `finetuned = false` to mean no RoPE. `_describe` never reads the result, so true is refused."""
    has_rope = [header.metadata.get("granite.rope.scaling.finetuned", True), *config.items("no_rope_layers", [])]
    return {"no_rope_layers": not all(has_rope)}


GRANITE = Family(
    model_type="granite",
    describe=_describe,
    template="granite",
    gguf=GgufMapping(
        "granite",
        _from_gguf,
        keys={
            "attention.scale": "attention_multiplier",
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        },
        permutes_qk=True,
    ),
)
