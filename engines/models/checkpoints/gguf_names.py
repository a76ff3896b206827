"""From GGUF's tensor names to Hugging Face's. A family's `GgufMapping` adds its own."""

import re

from chatui.engines.models.families.family import GgufMapping

_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
_OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_shexp": "mlp.gate_proj",
    "ffn_up_shexp": "mlp.up_proj",
    "ffn_down_shexp": "mlp.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}


def hf_name(name: str, mapping: GgufMapping) -> str:
    """An unknown name stays as it is within its layer, so that it can be reported."""
    if layer := _LAYER.fullmatch(name):
        return f"model.layers.{layer[1]}.{_translate(layer[2], {**_IN_LAYERS, **mapping.tensors})}"
    return _translate(name, {**_OUTSIDE_LAYERS, **mapping.tensors})


def _translate(name: str, table: dict[str, str]) -> str:
    """By the whole name, or else by the part before a suffix such as `.weight`, which is kept."""
    if name in table:
        return table[name]
    stem, dot, suffix = name.rpartition(".")
    return table.get(stem, stem) + dot + suffix
