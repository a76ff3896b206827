"""Which tool quantized a checkpoint, according to its config.json."""

from collections.abc import Mapping
from typing import Any


def quantization_settings(config: Mapping[str, Any]) -> Any:
    """The `quantization_config` of the model or of its text decoder. A damaged one may be of any type."""
    if settings := config.get("quantization_config"):
        return settings
    text = config.get("text_config")
    return text.get("quantization_config") if isinstance(text, dict) else None


def quantization_method(config: Mapping[str, Any]) -> str | None:
    """In lower case, such as `gptq`, `bitnet` or `mlx`. None if the config names none."""
    settings = quantization_settings(config)
    if isinstance(settings, dict):
        if settings.get("quant_method"):
            return str(settings["quant_method"]).strip().lower()
        if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            return "bitsandbytes"
    # MLX names no method, and keeps its settings under either key or both.
    for candidate in (settings, config.get("quantization")):
        if isinstance(candidate, dict) and "group_size" in candidate:
            return "mlx"
    return None
