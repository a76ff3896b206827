"""A decoder's architecture from its config alone, with every reason why the native engine cannot run it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from chatui.engines.core.errors import ChatuiError
from chatui.engines.formats.bitnet import read_bitnet
from chatui.engines.models.config import Config
from chatui.engines.models.families import FAMILIES, MULTIMODAL
from chatui.engines.models.specs import Architecture

__all__ = ["Architecture", "Unsupported", "read_architecture", "survey"]

# Their configs name code of their own, which transformers has since taken in.
_ADOPTED = ("phi3", "bitnet")


class Unsupported(ChatuiError):
    def __init__(self, obstacles: list[str]) -> None:
        super().__init__(f"The native engine cannot run this model: {'; '.join(obstacles)}.")
        self.obstacles = obstacles


def read_architecture(config: dict[str, Any], origin: Path) -> Architecture:
    """Raises `Unsupported`, or a `ChatuiError` that names `origin` if the config is damaged."""
    model, obstacles = survey(config, origin)
    if model is None or obstacles:
        raise Unsupported(obstacles)
    return model


def survey(values: dict[str, Any], origin: Path) -> tuple[Architecture | None, list[str]]:
    """The nearest architecture, if the family is known, and the ways in which it falls short."""
    outer = Config(values, origin)
    text = _text_part(outer)
    kind = str(text.get("model_type"))
    model = None
    if kind in FAMILIES:
        config = outer.beside({**FAMILIES[kind].defaults, **text})
        model = FAMILIES[kind].describe(config)
        config.refuse_unread_maths()
        if not config.flag("is_causal", True):
            config.lacks("bidirectional attention")
    else:
        outer.lacks(f"{kind} architecture")
    if quantization := values.get("quantization_config") or text.get("quantization_config"):
        method = _quantization_method(quantization)
        if method != "bitnet":
            outer.lacks(f"reader for {method} weights")
        elif model:
            model = replace(model, bitnet=read_bitnet(quantization, origin))
            if model.bitnet and model.bitnet.converts("lm_head") and (model.tied or model.bitnet.input_epsilon):
                outer.lacks("ternary head that is tied or normed")
    elif values.get("quantization"):
        outer.lacks("reader for MLX weights")
    if values.get("auto_map") and kind not in _ADOPTED:
        outer.obstacles.append("the model brings its own code")
    return model, outer.obstacles


def _text_part(config: Config) -> dict[str, Any]:
    if (kind := str(config.get("model_type"))) not in MULTIMODAL:
        return dict(config.values)
    text_kind, tied = MULTIMODAL[kind]
    text = {"model_type": text_kind, "tie_word_embeddings": tied, **config.section("text_config").values}
    return text | {"tie_word_embeddings": config.get("tie_word_embeddings", text["tie_word_embeddings"])}


def _quantization_method(settings: object) -> str:
    if not isinstance(settings, dict):
        return "such quantized"
    if "quant_method" in settings:
        return str(settings["quant_method"]).strip().lower()
    return "MLX" if "group_size" in settings else "bitsandbytes"
