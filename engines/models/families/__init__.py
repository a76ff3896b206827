"""The decoder families. Each file says how one differs from Llama, in config.json and in GGUF."""

from chatui.engines.models.families import (
    bitnet,
    gemma3,
    gemma4,
    granite,
    lfm2,
    llama,
    mistral,
    olmo,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)

_ALL = (
    bitnet.BITNET,
    gemma3.GEMMA3,
    gemma4.GEMMA4,
    granite.GRANITE,
    lfm2.LFM2,
    llama.LLAMA,
    mistral.MISTRAL,
    mistral.MINISTRAL3,
    olmo.OLMO2,
    olmo.OLMO3,
    phi3.PHI3,
    qwen2.QWEN2,
    qwen3.QWEN3,
    qwen3.QWEN3_MOE,
    qwen3_5.QWEN3_5,
    smollm3.SMOLLM3,
)
# By the config's `model_type`.
FAMILIES = {family.model_type: family for family in _ALL}
# By a GGUF file's `general.architecture`.
GGUF_FAMILIES = {family.gguf.architecture: family for family in _ALL if family.gguf.architecture}
# By the `model_type` of a multimodal model whose text decoder runs alone.
MULTIMODAL = {family.multimodal.model_type: family.multimodal for family in _ALL if family.multimodal}
