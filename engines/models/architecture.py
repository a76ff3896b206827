"""A decoder's architecture from its config alone, with every reason why the native engine cannot run it."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from chatui.engines.core.errors import ChatuiError
from chatui.engines.formats.bitnet import read_bitnet
from chatui.engines.formats.prequantized import quantization_method, quantization_settings, unsupported_quantization
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families import FAMILIES, MULTIMODAL
from chatui.engines.models.families.family import Family
from chatui.engines.models.specs import Architecture

__all__ = ["Architecture", "Unsupported", "inspect_config", "read_architecture"]


class Unsupported(ChatuiError):
    def __init__(self, unsupported: list[str]) -> None:
        causes = "; ".join(cause.rstrip(".") for cause in unsupported)
        super().__init__(f"The native engine cannot run this model: {causes}.")
        self.unsupported = unsupported


def read_architecture(config: dict[str, Any], origin: Path) -> Architecture:
    """Raises `Unsupported`, or a `ChatuiError` that names `origin` if the config is damaged."""
    arch, unsupported = inspect_config(config, origin)
    if arch is None or unsupported:
        raise Unsupported(unsupported)
    return arch


def inspect_config(values: dict[str, Any], origin: Path) -> tuple[Architecture | None, list[str]]:
    """The nearest architecture, if the family is known, and all that is unsupported in the config."""
    config = ModelConfig(values, origin)
    text = _text_config(config)
    model_type = str(text.get("model_type"))
    family = FAMILIES.get(model_type)
    arch = None
    if family:
        arch = _describe(family, config.with_values({**family.defaults, **text}))
    else:
        config.refuse("architecture", model_type)

    method, settings = quantization_method(values), quantization_settings(values)
    if method == "bitnet":
        if arch:
            arch = _with_bitnet(arch, settings, config)
    elif unreadable := unsupported_quantization(values):
        config.refuse("quantization", unreadable)

    if values.get("auto_map") and not (family and family.ignores_auto_map):
        config.unsupported.append("the model needs its own code (auto_map)")
    return arch, config.unsupported


def _text_config(config: ModelConfig) -> dict[str, Any]:
    """The config itself, or that of the text decoder in a multimodal model."""
    wrapper = MULTIMODAL.get(str(config.get("model_type")))
    if wrapper is None:
        return dict(config.values)
    defaults = {"model_type": wrapper.text_type, "tie_word_embeddings": wrapper.tied}
    # Qwen2.5-VL's published configs keep the decoder's keys at the top.
    flat = {key: value for key, value in config.values.items() if key != "model_type"}
    text = {**defaults, **(config.section("text_config").values if "text_config" in flat else flat)}
    return text | {"tie_word_embeddings": config.get("tie_word_embeddings", text["tie_word_embeddings"])}


def _describe(family: Family, config: ModelConfig) -> Architecture:
    arch = family.describe(config)
    config.refuse_unread_options()
    if not config.flag("is_causal", True):
        config.refuse("attention", "bidirectional")
    return arch


def _with_bitnet(arch: Architecture, settings: dict[str, Any], config: ModelConfig) -> Architecture:
    bitnet = read_bitnet(settings, config.origin)
    if bitnet.converts("lm_head") and (arch.tied or bitnet.input_epsilon):
        config.refuse("lm_head", "ternary and also tied or normed")
    return replace(arch, bitnet=bitnet)
