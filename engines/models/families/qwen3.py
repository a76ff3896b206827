"""Qwen 3, dense and as a mixture of experts: Qwen 2 with QK-norm in place of the biases."""

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, biases, decoder, experts, layer_count, mlp
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping
from chatui.engines.models.families.gguf_helpers import mlp_width
from chatui.engines.models.families.qwen2 import QWEN2, qwen_layer_types, qwen_window
from chatui.engines.models.specs import Architecture, LayerSpec


def _dense(config: ModelConfig) -> Architecture:
    kinds = qwen_layer_types(config)
    return decoder(config, [attention(config, kind, qk_norm="head", **biases(config)) for kind in kinds])


def _moe(config: ModelConfig) -> Architecture:
    block = attention(config, window=qwen_window(config), qk_norm="head", **biases(config))
    routed = experts(config, "num_experts_per_tok", normalize=config.flag("norm_topk_prob"))
    dense_layers, step = config.items("mlp_only_layers", []), config.count("decoder_sparse_step", 1)
    layers = []
    for index in range(layer_count(config)):
        is_dense = index in dense_layers or (index + 1) % step != 0
        layers.append(LayerSpec(block, mlp(config)) if is_dense else LayerSpec(block, None, routed))
    return decoder(config, layers)


def _moe_from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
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
    gguf=GgufMapping("qwen3moe", _moe_from_gguf),
)
