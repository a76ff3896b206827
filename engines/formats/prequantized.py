"""Which tool quantized a checkpoint, according to its config.json."""

from collections.abc import Mapping
from typing import Any

# By method, the key that names its variant, and the variants that `formats/quantized/` reads. The first is the default.
_VARIANTS = {
    "mlx": ("mode", ("affine", "mxfp4", "nvfp4", "mxfp8")),
    "awq": ("version", ("gemm",)),
    "gptq": ("checkpoint_format", ("gptq", "gptq_v2")),
    "fp8": ("fmt", ("e4m3",)),
    "mxfp4": ("", ("",)),
    "modelopt": ("quant_algo", ("nvfp4", "w4a16_nvfp4", "fp8", "mixed_precision")),
    "compressed-tensors": (
        "format",
        (
            *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
            *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
        ),
    ),
}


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


def unsupported_quantization(config: Mapping[str, Any]) -> str | None:
    """What keeps the native engine from reading another tool's quantized weights, if anything does."""
    method, settings = quantization_method(config), quantization_settings(config) or config.get("quantization")
    if not settings:
        return None
    if method not in _VARIANTS or not isinstance(settings, dict):
        return method or "an unnamed method"
    key, known = _VARIANTS[method]
    if (variant := str(settings.get(key) or known[0]).lower()) not in known:
        return f"{method} as {variant:.40}"
    if settings.get("transform_config"):
        return f"{method} with rotated weights"
    if len(integer_widths(config)) > 1:
        return f"{method} with integers of several widths"
    return None


def integer_widths(config: Mapping[str, Any]) -> set[int]:
    """The bits of the integer weights in a config of compressed-tensors."""
    settings = quantization_settings(config)
    groups = settings.get("config_groups") if isinstance(settings, dict) else None
    schemes = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if isinstance(groups, dict)
        else []
    )
    widths = [each.get("num_bits") for each in schemes if isinstance(each, dict) and each.get("type", "int") == "int"]
    return {bits for bits in widths if type(bits) is int}
