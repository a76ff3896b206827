"""One entry of the catalogue, from a quick read: enough to list a model, or to know that it cannot chat."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object
from chatui.engines.formats.gguf.files import shards, tag_of
from chatui.engines.formats.gguf.metadata import leading_keys
from chatui.engines.formats.prequantized import quantization_method
from chatui.engines.sources import adapters
from chatui.engines.sources.folder import TOKENIZER_OR_CONFIG, weight_files

KEY_BYTES = (1 << 13, 1 << 20)
"""How much of a GGUF file nearly always holds its leading keys, and how much is read if that does not."""
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_NOT_FOR_CHAT = re.compile(r"bert|clip|t5|embed|whisper|wavtokenizer|flux|sd\d|sdxl|wan|paligemma|musicgen|tts")


@dataclass(frozen=True)
class CatalogueEntry:
    """`name` is what `load` takes, and `size` the bytes of weights on disk. `fault` says why it cannot be read."""

    name: str
    label: str
    path: Path
    place: str
    format: str = ""
    size: int = 0
    complete: bool = True
    fault: str | None = None


def inspect_entry(model: CatalogueEntry, names: Collection[str] | None = None) -> CatalogueEntry | None:
    """`model` with what its files say; `None` if it cannot chat. A folder comes with the `names` in it."""
    try:
        return _gguf(model) if names is None else _folder(model, names)
    except ChatuiError as error:
        return replace(model, fault=str(error))
    except (OSError, ValueError) as error:
        return replace(model, fault=f"Cannot read {model.path}: {getattr(error, 'strerror', None) or error}.")


def holds_model(names: Collection[str]) -> bool:
    return "config.json" in names or adapters.SETTINGS_FILE in names


def _folder(model: CatalogueEntry, names: Collection[str]) -> CatalogueEntry | None:
    folder = model.path
    if adapters.SETTINGS_FILE in names and adapters.is_adapter(folder):
        if adapters.read_settings(folder).get("task_type") not in (None, "CAUSAL_LM"):
            return None
        sizes = _sizes([folder / name for name in adapters.WEIGHT_FILES])
        return replace(model, format="LoRA", size=sum(sizes), complete=any(sizes))
    config = read_json_object(folder / "config.json")
    if "modules.json" in names or not _generates_text(config):  # That file marks a model for sentence embeddings.
        return None
    files = weight_files(folder)
    sizes = _sizes(files)
    has_tokenizer = any(name in names for name in TOKENIZER_OR_CONFIG)
    # Outside the Hub's cache, a tokenizer may come from the model's base.
    complete = all(sizes) and (has_tokenizer or model.name == str(folder))
    if quantization_method(config) == "mlx":
        kind = "MLX"
    else:
        kind = "safetensors" if files[0].suffix == ".safetensors" else "PyTorch"
    return replace(model, format=kind, size=sum(sizes), complete=complete)


def _generates_text(config: dict[str, Any]) -> bool:
    if config.get("is_encoder_decoder") or _NOT_FOR_CHAT.search(str(config.get("model_type"))):
        return False
    classes = str(config.get("architectures") or config.get("auto_map"))
    return any(kind in classes for kind in _GENERATING_CLASSES)


def _gguf(model: CatalogueEntry) -> CatalogueEntry | None:
    sizes, tag = _sizes(shards(model.path)), tag_of(model.path.name)
    model = replace(model, format="GGUF" if tag == model.path.name else f"GGUF {tag}", size=sum(sizes))
    if not all(sizes):
        model = replace(model, complete=False)
    if not sizes[0]:
        return model
    try:
        keys = _leading_keys(model.path)
    except ChatuiError as error:
        return replace(model, fault=str(error))
    kind = str(keys.get("general.architecture"))
    is_model = "general.architecture" in keys and keys.get("general.type", "model") == "model"
    is_embedding_model = bool(keys.get(f"{kind}.pooling_type"))
    if not is_model or is_embedding_model or _NOT_FOR_CHAT.search(kind):
        return None
    return model


def _leading_keys(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        start = file.read(KEY_BYTES[0])
        try:
            return leading_keys(start, path)
        except ChatuiError:
            return leading_keys(start + file.read(KEY_BYTES[1]), path)


def _sizes(paths: list[Path]) -> list[int]:
    sizes = []
    for path in paths:
        try:
            sizes.append(path.stat().st_size)
        except FileNotFoundError:
            sizes.append(0)
    return sizes
