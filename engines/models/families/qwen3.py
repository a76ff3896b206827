"""Qwen 3, dense and as a mixture of experts: Qwen 2 with QK-norm in place of the biases."""

from msgspec.structs import replace

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, biases, decoder, layer_count, mlp
from chatui.engines.models.families.experts import experts, softmax_router
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping, Multimodal
from chatui.engines.models.families.gguf_helpers import mlp_width
from chatui.engines.models.families.qwen2 import QWEN2, qwen_layer_types, qwen_window
from chatui.engines.models.specs import Architecture, ExpertsSpec, MlpSpec


def _dense(config: ModelConfig) -> Architecture:
    kinds = qwen_layer_types(config)
    return decoder(config, [attention(config, kind, qk_norm="head", **biases(config)) for kind in kinds])


def _moe(config: ModelConfig) -> Architecture:
    block = attention(config, window=qwen_window(config), qk_norm="head", **biases(config))
    routed = experts(config, softmax_router(config, normalize=config.flag("norm_topk_prob")))
    return decoder(config, [(block, module) for module in sparse_or_dense(config, routed)])


def sparse_or_dense(config: ModelConfig, routed: ExpertsSpec) -> list[ExpertsSpec | MlpSpec]:
    dense_layers, step = config.items("mlp_only_layers", []), config.count("decoder_sparse_step", 1)
    is_dense = [index in dense_layers or (index + 1) % step != 0 for index in range(layer_count(config))]
    return [mlp(config) if dense else routed for dense in is_dense]


def moe_from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    """Only the tensors show which layers are dense."""
    dense_layers = [index for index in range(config.count("num_hidden_layers")) if mlp_width(header, index)]
    return {
        "norm_topk_prob": True,
        "mlp_only_layers": dense_layers,
        "intermediate_size": mlp_width(header, dense_layers[0]) if dense_layers else None,
    }


QWEN3 = Family(
    model_type="qwen3",
    describe=_dense,
    template="chatml",
    defaults={**QWEN2.defaults, "head_dim": 128},
    gguf=GgufMapping("qwen3"),
)
QWEN3_MOE = Family(
    model_type="qwen3_moe",
    describe=_moe,
    template="chatml",
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts_per_tok": 8,
    },
    gguf=GgufMapping("qwen3moe", moe_from_gguf),
)
_VL_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}
QWEN3_VL = replace(
    QWEN3,
    model_type="qwen3_vl_text",
    defaults={**QWEN3.defaults, **_VL_DEFAULTS},
    gguf=GgufMapping("qwen3vl"),
    multimodal=Multimodal("qwen3_vl", "qwen3_vl_text", tied=False),
)
QWEN3_VL_MOE = replace(
    QWEN3_MOE,
    model_type="qwen3_vl_moe_text",
    defaults={**_VL_DEFAULTS, "num_key_value_heads": 16, "num_experts_per_tok": 4, "norm_topk_prob": True},
    gguf=GgufMapping("qwen3vlmoe", moe_from_gguf),
    multimodal=Multimodal("qwen3_vl_moe", "qwen3_vl_moe_text", tied=False),
)
