"""What the forward pass calls each tensor of a GGUF file."""

import re

from chatui.engines.models.specs import Architecture

_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    **dict.fromkeys(("output_norm", "token_embd_norm"), "model.norm"),
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
# These have no `.weight` or `.bias` in one of the two namings.
_WHOLE_NAMES = {
    "ssm_a": "linear_attn.A_log",
    **dict.fromkeys(("ssm_dt", "ssm_dt.bias"), "linear_attn.dt_bias"),
    **dict.fromkeys(("layer_output_scale", "layer_output_scale.weight"), "layer_scalar"),
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    **{f"post_ffw_norm{which}": f"post_feedforward_layernorm{which}" for which in ("", "_1", "_2")},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
    "ffn_gate_inp": "mlp.gate",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
    "ssm_beta_alpha": "linear_attn.in_proj_b_a",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_BY_FAMILY = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "qwen3_5_text": {"attn_qkv": "linear_attn.in_proj_qkv"},
    **{family: {"ffn_norm": "pre_feedforward_layernorm"} for family in ("gemma3_text", "gemma4_text")},
}


def our_name(name: str, model: Architecture) -> str:
    """A name that is not known stays as it is within its layer, so that it can be reported."""
    layer = re.fullmatch(r"blk\.(\d{1,9})\.(.+)", name)
    stem, dot, kind = (layer[2] if layer else name).rpartition(".")
    if layer is None:
        return _OUTSIDE_LAYERS.get(stem, stem) + dot + kind
    stem = _BY_FAMILY.get(model.family, {}).get(stem) or _IN_LAYERS.get(stem, stem)
    return f"model.layers.{layer[1]}.{_WHOLE_NAMES.get(layer[2], stem + dot + kind)}"
