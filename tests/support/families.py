"""A small random model of every native family, with each weight and option moved off its default."""

import numpy as np

from chatui.engines.backends.native.loader import open_engine
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.sources.model_files import files_at
from support.scripted import END, VOCAB_SIZE, byte_backend

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": END,
}
FULL, SLIDING = "full_attention", "sliding_attention"


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 700.0, **settings}}


def longrope(pairs, **settings):
    factors = {"short_factor": np.linspace(1, 2, pairs).tolist(), "long_factor": np.linspace(2, 9, pairs).tolist()}
    return rope("longrope", **factors, **settings) | {"original_max_position_embeddings": 32}


_YARN = {"factor": 8.0, "original_max_position_embeddings": 32}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_UPPER_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
_GEMMA = {"head_dim": 32, "sliding_window": 9, "final_logit_softcapping": 3.0, "attention_bias": True}
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "num_hidden_layers": 4, "layer_types": [SLIDING, FULL, SLIDING, FULL]}
_DELTA_NET = {"num_hidden_layers": 4, "head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32} | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_MROPE = rope("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _ROUTED | {"num_experts": 5, "shared_expert_intermediate_size": 64}
_SIGMOID = _ROUTED | {"n_routed_experts": 6, "routed_scaling_factor": 1.7}
_LATENT = _SIGMOID | {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.6, "logits_scaling": 5.0}
_GRANITE_HYBRID = (
    _GRANITE
    | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "shared_intermediate_size": 64}
    | {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}
)
_NEMOTRON = {"num_hidden_layers": 4, "head_dim": 32, "layer_norm_epsilon": 1e-2, "chunk_size": 16} | {
    "mamba_num_heads": 6,
    "mamba_head_dim": 32,
    "ssm_state_size": 24,
    "n_groups": 3,
}
_NEMOTRON_MOE = _NEMOTRON | _SIGMOID | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 96}

# Name: (model type, config).
CASES = {
    "llama": ("llama", {"head_dim": 32, **_BIASES, **rope("default")}),
    "llama-tied-linear": ("llama", {"tie_word_embeddings": True, **rope("linear", factor=3.0)}),
    "llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=3.0, **_YARN)),
    "mistral": ("mistral", {"sliding_window": 9}),
    "ministral3": (
        "ministral3",
        {"head_dim": 32, **rope("yarn", **_YARN, mscale=1.5, mscale_all_dim=0.5, llama_4_scaling_beta=0.4)},
    ),
    "qwen2": ("qwen2", _UPPER_WINDOW | rope("yarn", **_YARN, beta_fast=4.0, beta_slow=0.5)),
    "qwen3": (
        "qwen3",
        {"head_dim": 32, "attention_bias": True}
        | _UPPER_WINDOW
        | rope("yarn", **_YARN, attention_factor=1.4, truncate=False),
    ),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "qwen3_moe-mixed": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "num_hidden_layers": 4}
        | {"decoder_sparse_step": 2, "mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 9},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "use_sliding_window": True, "sliding_window": 9, **_BIASES}),
    "granite": ("granite", _GRANITE | _BIASES),
    "phi3": ("phi3", {"sliding_window": 9}),
    "phi3-longrope": ("phi3", longrope(6, partial_rotary_factor=0.75)),
    "olmo2": ("olmo2", {"attention_bias": True}),
    "olmo3": (
        "olmo3",
        {"num_hidden_layers": 4, "sliding_window": 9, "rope_scaling": {"rope_type": "yarn", **_YARN}},
    ),
    "bitnet": ("bitnet", {"attention_bias": True}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"query_pre_attn_scalar": 20, "num_hidden_layers": 6, "rope_local_base_freq": 300.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-experts": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET | _MROPE),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "conv_L_cache": 4, "norm_eps": 1e-2}
        | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.3},
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _MROPE | _SHARED),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _SHARED | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 32, "intermediate_size": 64, "sliding_window": 9, "swiglu_limit": 1.2, "swiglu_alpha": 1.3}
        | {"num_local_experts": 5, "num_experts_per_tok": 2}
        | rope("yarn", **_YARN, truncate=False),
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 2},
    ),
    "glm4_moe": (
        "glm4_moe",
        _SIGMOID
        | {"num_hidden_layers": 3, "head_dim": 32, "n_shared_experts": 2, "use_qk_norm": True, "attention_bias": True},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT | {"q_lora_rank": 96, "v_head_dim": 64, "attention_bias": True}),
    "glm4_moe_lite-unfactored": (
        "glm4_moe_lite",
        _LATENT | {"q_lora_rank": None, "v_head_dim": 32, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "granite_hybrid": (
        "granitemoehybrid",
        _GRANITE_HYBRID | {"num_local_experts": 5, "num_experts_per_tok": 2, "position_embedding_type": "nope"},
    ),
    "granite_hybrid-dense": (
        "granitemoehybrid",
        _GRANITE_HYBRID
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
        | {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 3},
    ),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*M", "mlp_bias": True}),
    "nemotron_h-experts": ("nemotron_h", _NEMOTRON_MOE),
    "nemotron_h-latent": ("nemotron_h", _NEMOTRON_MOE | {"moe_latent_size": 32}),
    "lfm2_moe": (
        "lfm2_moe",
        _ROUTED
        | {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "num_dense_layers": 1, "norm_eps": 1e-2}
        | {"num_experts": 5, "routed_scaling_factor": 1.4},
    ),
    "lfm3": (
        "lfm3",
        {"num_hidden_layers": 5, "head_dim": 32, "sliding_window": 9, "attention_bias": True, "conv_bias": True},
    ),
    "gemma2": ("gemma2", _GEMMA | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 1.5}),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 9}),
}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 64, "depth": 1, "num_heads": 2}
# The decoders that transformers builds only inside a multimodal model.
WRAPPED_CASES = {
    "qwen2_5_vl": ("qwen2_5_vl_text", _UPPER_WINDOW | rope("default", mrope_section=[2, 3, 3])),
    "qwen3_vl": ("qwen3_vl_text", {"head_dim": 32} | rope("default", mrope_section=[6, 5, 5])),
    "qwen3_vl_moe": (
        "qwen3_vl_moe_text",
        _ROUTED | {"num_experts": 4, "moe_intermediate_size": 96} | rope("default", mrope_section=[3, 3, 2]),
    ),
}


def randomize(module):
    import torch

    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.dim() > 1:
                tensor.copy_(noise * tensor.shape[-1] ** -0.5)
            else:
                tensor.copy_(0.2 * noise + (0.8 if "bias" not in name and "A_log" not in name else 0))
    return module.eval()


def case_config(case, **changes):
    import copy

    from transformers import AutoConfig

    model_type, settings = (CASES | WRAPPED_CASES)[case]
    return AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | settings | changes))


def save_case(folder, case, **changes):
    """Write the model with a byte tokenizer into `folder`, and return its transformers module."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = case_config(case, **changes)
    if case in WRAPPED_CASES:
        config = AutoConfig.for_model(case, text_config=config.to_dict(), vision_config=dict(QWEN_VISION))
        module = randomize(AutoModelForImageTextToText.from_config(config))
    else:
        eager = {"attn_implementation": "eager"} if case == "gemma2" else {}  # SDPA leaves out the soft cap.
        module = randomize(AutoModelForCausalLM.from_config(config, **eager))
    module.save_pretrained(folder)
    byte_backend().save(str(folder / "tokenizer.json"))
    return module


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def true_logits(module, ids):
    import torch

    with torch.no_grad():
        return module(torch.tensor([ids]), use_cache=False).logits[0].float().numpy()


def open_native(path, monitor=None, **options):
    """In float32 unless told otherwise."""
    options = LoadOptions(**{"device": "cpu", "quant": "none", "bf16": False, "threads": 1, **options})
    return open_engine(files_at(path, options), options, monitor or Monitor())


def relative_error(found, expected):
    return float(np.abs(found - expected).max() / np.abs(expected).max())
