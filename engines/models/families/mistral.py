"""Mistral: Llama with a sliding window. Ministral 3 also scales its queries with the position.

Mixtral has experts in place of the MLP.
"""

from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import NUMBERED_PROJECTIONS, attention, decoder, layer_types
from chatui.engines.models.families.experts import experts, softmax_router
from chatui.engines.models.families.family import Family, GgufMapping, Multimodal
from chatui.engines.models.families.rope_settings import PLAIN_ROPE, SLIDING, RopeOptions
from chatui.engines.models.specs import Architecture


def _mistral(config: ModelConfig, rope: RopeOptions = PLAIN_ROPE) -> Architecture:
    if config.get("layer_types"):
        return decoder(config, [attention(config, kind, rope) for kind in layer_types(config, lambda _: True)])
    return decoder(config, attention(config, SLIDING, rope))


def _ministral3(config: ModelConfig) -> Architecture:
    return _mistral(config, RopeOptions(scales_queries=True))


def _mixtral(config: ModelConfig) -> Architecture:
    return decoder(config, attention(config, SLIDING), experts(config, softmax_router(config), "intermediate_size"))


MISTRAL = Family(
    model_type="mistral",
    describe=_mistral,
    template="mistral",
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    gguf=GgufMapping(permutes_qk=True),  # Its files say `llama`.
    multimodal=Multimodal("mistral3", "mistral", tied=True),
)
MINISTRAL3 = Family(
    model_type="ministral3",
    describe=_ministral3,
    template="mistral",
    defaults={**MISTRAL.defaults, "rms_norm_eps": 1e-5, "head_dim": 128, "sliding_window": None},
    gguf=GgufMapping("mistral3", permutes_qk=True),
)
MIXTRAL = Family(
    model_type="mixtral",
    describe=_mixtral,
    template="mistral",
    defaults={
        **MISTRAL.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    renames={"block_sparse_moe": "mlp", **NUMBERED_PROJECTIONS},
    gguf=MISTRAL.gguf,
)
