"""The decoder families. Each file says how one differs from Llama, in config.json and in GGUF."""

from chatui.engines.models.families import (
    bitnet,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    nemotron_h,
    olmo,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)

_ALL = (
    bitnet.BITNET,
    gemma2.GEMMA2,
    gemma3.GEMMA3,
    gemma4.GEMMA4,
    gemma4.GEMMA4_UNIFIED,
    glm4_moe.GLM4_MOE,
    glm4_moe.GLM4_MOE_LITE,
    gpt_oss.GPT_OSS,
    granite.GRANITE,
    granite.GRANITE_HYBRID,
    lfm2.LFM2,
    lfm2.LFM2_MOE,
    lfm2.LFM3,
    llama.LLAMA,
    mistral.MISTRAL,
    mistral.MINISTRAL3,
    mistral.MIXTRAL,
    nemotron_h.NEMOTRON_H,
    olmo.OLMO2,
    olmo.OLMO3,
    phi3.PHI3,
    qwen2.QWEN2,
    qwen2.QWEN2_5_VL,
    qwen3.QWEN3,
    qwen3.QWEN3_MOE,
    qwen3.QWEN3_VL,
    qwen3.QWEN3_VL_MOE,
    qwen3_5.QWEN3_5,
    qwen3_5.QWEN3_5_MOE,
    qwen3_5.QWEN3_NEXT,
    smollm3.SMOLLM3,
)
# By the config's `model_type`.
FAMILIES = {family.model_type: family for family in _ALL}
# By a GGUF file's `general.architecture`.
GGUF_FAMILIES = {name: family for family in _ALL for name in (family.gguf.architecture, *family.gguf.aliases) if name}
# By the `model_type` of a multimodal model whose text decoder runs alone.
MULTIMODAL = {family.multimodal.model_type: family.multimodal for family in _ALL if family.multimodal}
