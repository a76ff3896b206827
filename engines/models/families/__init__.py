"""The decoder families, by `model_type`. Each is a short description of how it differs from Llama."""

from chatui.engines.models.families import gemma4, lfm2, llama, qwen2

FAMILIES = llama.FAMILIES | qwen2.FAMILIES | gemma4.FAMILIES | lfm2.FAMILIES

# Models whose text part runs alone: the type of that part where its config does not say, and whether its head is tied.
MULTIMODAL = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "qwen3_5": ("qwen3_5_text", False),
    "mistral3": ("mistral", True),
}
