"""Gemma 4: Gemma 3 with shared KV caches, per-layer embeddings, and experts beside the MLP."""

from msgspec.structs import replace

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import decoder, mlp
from chatui.engines.models.families.experts import experts
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping, Multimodal
from chatui.engines.models.families.gemma3 import GEMMA3, PERIOD, gemma_attention, gemma_layer_types, gemma_options
from chatui.engines.models.families.gguf_helpers import has_weight, mlp_width, sliding_layers
from chatui.engines.models.families.rope_settings import FULL, SLIDING
from chatui.engines.models.specs import (
    Architecture,
    BlockSpec,
    MlpSpec,
    ParallelExpertsSpec,
    PerLayerInputSpec,
    RouterSpec,
)


def _describe(config: ModelConfig) -> Architecture:
    kinds = [*gemma_layer_types(config)[:-1], FULL]
    # The last `num_kv_shared_layers` read the KV cache of the last earlier layer of their type.
    first_shared = len(kinds) - config.count("num_kv_shared_layers", 0, most=len(kinds))
    owners = {kind: index for index, kind in enumerate(kinds[:first_shared])}
    config.require(owners.keys() == set(kinds), "num_kv_shared_layers", "few enough to leave a layer of each type")
    plain_mlp = mlp(config)
    shared_mlp = MlpSpec(width=2 * plain_mlp.width) if config.flag("use_double_wide_mlp") else plain_mlp
    k_eq_v = config.flag("attention_k_eq_v")
    routed = (
        experts(config, RouterSpec(top_k=config.count("top_k_experts"))) if config.flag("enable_moe_block") else None
    )
    input_size, vocabulary = config.count("hidden_size_per_layer_input", 0), config.count("vocab_size")
    per_layer_input = (
        [BlockSpec(PerLayerInputSpec(input_size), None, "post_per_layer_input_norm")] if input_size else []
    )
    layers = []
    for index, (kind, sizes) in enumerate(zip(kinds, _attention_sizes(config, kinds), strict=True)):
        block = gemma_attention(config, kind, scale=1.0, value_norm=True, **sizes)
        block = replace(block, values_from_keys=k_eq_v and kind == FULL)
        if index >= owners[kind] and kind in kinds[first_shared:]:
            block = replace(block, kv_source_layer=owners[kind])
        dense = shared_mlp if index >= first_shared else plain_mlp
        second = BlockSpec(ParallelExpertsSpec(dense, routed), None, "post_feedforward_layernorm") if routed else dense
        layers.append((block, second, *per_layer_input))

    if input_size and config.count("vocab_size_per_layer_input", vocabulary) != vocabulary:
        config.refuse("config option", "a vocab_size_per_layer_input other than vocab_size")
    return decoder(config, layers, per_layer_input_size=input_size, has_layer_scalar=True, **gemma_options(config))


def _attention_sizes(config: ModelConfig, kinds: list[str]) -> list[dict[str, int]]:
    """For each layer, its own head size and KV heads. 0 or an absent key means the config's."""
    if config.get("per_layer_config") is None:
        global_kv_heads = config.count("num_global_key_value_heads", 0)
        full = {"head_size": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v"):
            full["kv_heads"] = global_kv_heads
        return [full if kind == FULL else {} for kind in kinds]
    section, sizes = config.section("per_layer_config"), {}
    for key in section.values:
        layer = section.section(key)
        number = str(key).lstrip("0") or "0"  # The keys may be padded with zeros.
        sizes[number] = {"head_size": layer.count("head_dim", 0), "kv_heads": layer.count("num_key_value_heads", 0)}
        for option in layer.unread():
            config.refuse("config option", f"{option} for single layers")
    return [sizes.get(str(index), {}) for index in range(len(kinds))]


def _from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    changes, count = sliding_layers(config, PERIOD), config.count("num_hidden_layers")
    kinds, kv_heads = changes["layer_types"], config.get("num_key_value_heads")
    kv_heads = config.items("num_key_value_heads", [], count) if isinstance(kv_heads, list) else [kv_heads] * count
    head_sizes = {FULL: config.count("head_dim"), SLIDING: config.count("attention.key_length_swa")}
    has_partial_rope = config.count("rope.dimension_count_swa", head_sizes[SLIDING]) != head_sizes[SLIDING]
    return changes | {
        "per_layer_config": {
            str(index): {"head_dim": head_sizes[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
        },
        "num_key_value_heads": kv_heads[0],
        "rope_parameters": {FULL: {}, SLIDING: {}},
        "rope.dimension_count_swa": has_partial_rope,  # Nothing reads it, so true is refused.
        "hidden_size_per_layer_input": config.get("hidden_size_per_layer_input"),  # If absent, not the default.
        "attention_k_eq_v": FULL in kinds and not has_weight(header, f"blk.{kinds.index(FULL)}.attn_v"),
        "use_double_wide_mlp": mlp_width(header, count - 1) not in (None, config.get("intermediate_size")),
        "enable_moe_block": bool(config.get("num_experts")),
        "top_k_experts": config.get("num_experts_per_tok"),
        "num_experts_per_tok": None,
    }


GEMMA4 = Family(
    model_type="gemma4_text",
    describe=_describe,
    template="gemma4",
    defaults={
        **GEMMA3.defaults,
        "vocab_size": 262144,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}, SLIDING: {}},
    },
    renames={r"(?<=\d\.)experts\.": "mlp.experts.", r"router\.proj": "mlp.gate"},
    gguf=GgufMapping(
        "gemma4",
        _from_gguf,
        keys={
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        },
        tensors={
            **GEMMA3.gguf.tensors,
            "per_layer_token_embd": "model.embed_tokens_per_layer",
            "per_layer_model_proj": "model.per_layer_model_projection",
            "per_layer_proj_norm": "model.per_layer_projection_norm",
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "layer_output_scale": "layer_scalar",
            "layer_output_scale.weight": "layer_scalar",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # Ollama's name.
        },
    ),
    multimodal=Multimodal("gemma4", "gemma4_text", tied=True),
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    model_type="gemma4_unified_text",
    defaults={
        **GEMMA4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    },
    gguf=GgufMapping(),  # Its files say `gemma4`.
    multimodal=Multimodal("gemma4_unified", "gemma4_unified_text", tied=True),
)
