"""Makes a profile from a model's headers, or from its config and the sizes of its files."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object
from chatui.engines.formats.gguf.files import tag_of
from chatui.engines.formats.gguf.header import read_gguf
from chatui.engines.formats.safetensors import list_tensors
from chatui.engines.models.allocator import Inventory
from chatui.engines.models.architecture import Architecture, Unsupported, survey
from chatui.engines.models.checkpoints import open_checkpoint
from chatui.engines.models.checkpoints.gguf_config import architecture_from_keys
from chatui.engines.models.decoder import take_inventory
from chatui.engines.planning.planner import BITS_PER_WEIGHT, cache_bytes, matrix_bytes
from chatui.engines.planning.profile import SHORT_CHAT_TOKENS, Profile, Sizes, as_stored
from chatui.engines.planning.weight_sizes import step_bytes
from chatui.engines.sources.folder import weight_files

K_QUANT_GROWTH = 1.1
"""Repacking widens the scales of llama.cpp's K blocks."""
_FLOAT_TAGS = ("F16", "FP16", "BF16", "F32", "FP32")


def from_disk(path: Path) -> Profile:
    if path.is_file():
        metadata = read_gguf(path).metadata
        has_template = any(key.startswith("tokenizer.chat_template") for key in metadata)
    else:
        files = (path / "tokenizer_config.json", path / "chat_template.json")
        has_template = (path / "chat_template.jinja").exists()
        has_template = has_template or any(read_json_object(file).get("chat_template") for file in files)
    try:
        checkpoint = open_checkpoint(path)
        profile = _native(checkpoint.model, checkpoint.inventory)
    except Unsupported as error:
        if path.is_file():
            tensors = read_gguf(path).tensors.values()
            profile = _unsupported_gguf(metadata, error, sum(math.prod(tensor.shape) for tensor in tensors))
        else:
            weights = weight_files(path)
            config, size = read_json_object(path / "config.json"), sum(file.stat().st_size for file in weights)
            profile = _hosted(config, error.obstacles, size, _count_parameters(weights))
    return replace(profile, has_template=has_template)


def from_config(
    config: dict[str, Any], origin: Path, file_bytes: int, in_safetensors: bool, parameters: int
) -> Profile:
    model, obstacles = survey(config, origin)
    obstacles += ["the weights are not in safetensors files"] * (not in_safetensors)
    if model is None or obstacles:
        return _hosted(config, obstacles, file_bytes, parameters)
    inventory = take_inventory(model)
    profile = _native(model, inventory)
    if file_bytes and (model.bitnet or file_bytes < 1.6 * inventory.parameters):
        size = min(file_bytes, profile.sizes["int4"].weights[1]) if model.bitnet else file_bytes
        return _quantized(profile, "ternary" if model.bitnet else "packed", size)
    return profile


def from_gguf_keys(keys: dict[str, Any], name: str, file_bytes: int, parameters: int) -> Profile:
    """The leading keys may not give the vocabulary, so the weights go by the file's size."""
    try:
        model = architecture_from_keys(keys, Path(name))
    except Unsupported as error:
        return _unsupported_gguf(keys, error, parameters)
    profile, tag = _native(model, take_inventory(model)), tag_of(name)
    profile = replace(profile, parameters=parameters or profile.parameters, vocabulary=max(model.vocabulary, 100_000))
    if tag not in _FLOAT_TAGS:
        return _quantized(profile, "GGUF" if tag == name else tag, file_bytes * (K_QUANT_GROWTH if "_K" in tag else 1))
    scale = file_bytes / profile.sizes["none"].weights["32" not in tag]
    return replace(profile, sizes={quant: _scaled(sizes, scale) for quant, sizes in profile.sizes.items()})


def _native(model: Architecture, inventory: Inventory) -> Profile:
    def sizes(quant: str) -> Sizes:
        wide, narrow = (
            {name: matrix_bytes(inventory, name, quant, sixteen) for name in inventory.matrices}
            for sixteen in (False, True)
        )
        steps = step_bytes(model, wide, False, SHORT_CHAT_TOKENS), step_bytes(model, narrow, True, SHORT_CHAT_TOKENS)
        return Sizes((sum(wide.values()), sum(narrow.values())), steps)

    stored = inventory.stored_quant
    quants = [stored] if stored == "ternary" else ["none", "int8", "int4", *([stored] if stored else [])]
    return Profile(
        engine="native",
        parameters=inventory.parameters,
        context=model.max_context,
        stored_quant=stored,
        sizes={quant: sizes(quant) for quant in quants},
        cache_values=inventory.cache_values_per_token,
        state_bytes=cache_bytes(inventory, 0, True),
        vocabulary=model.vocabulary,
    )


def _quantized(profile: Profile, quant: str, size: float) -> Profile:
    alike = profile.sizes["int4"]
    step = size * min(alike.step[1] / alike.weights[1], 1)
    return replace(profile, stored_quant=quant, sizes={quant: as_stored(size, step)})


def _scaled(sizes: Sizes, scale: float) -> Sizes:
    (a, b), (c, d) = ([int(size * scale) for size in pair] for pair in (sizes.weights, sizes.step))
    return Sizes((a, b), (c, d))


def _unsupported_gguf(keys: dict[str, Any], error: Unsupported, parameters: int) -> Profile:
    context = _first_count(keys, f"{keys.get('general.architecture')}.context_length")
    return Profile(reason=f"{error} A server such as llama-server may.", parameters=parameters, context=context)


def _hosted(config: dict[str, Any], obstacles: Sequence[str], file_bytes: int, parameters: int) -> Profile:
    """Goes by the names that most configs use."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    heads = _first_count(text, "num_attention_heads", "n_head")
    head_size = _first_count(text, "head_dim") or _first_count(text, "hidden_size", "n_embd") // (heads or 1)
    kv_width = (_first_count(text, "num_key_value_heads") or heads) * head_size if heads else 0
    is_quantized = bool(config.get("quantization_config") or config.get("quantization"))
    is_wide = (config.get("dtype") or config.get("torch_dtype") or "float32") == "float32"
    parameters = parameters or (0 if is_quantized else file_bytes // (4 if is_wide else 2))
    floats = (4 * parameters, 2 * parameters)
    packed = {quant: as_stored(*[parameters * bits / 8] * 2) for quant, bits in BITS_PER_WEIGHT.items()}
    return Profile(
        engine="" if config.get("quantization") and not config.get("quantization_config") else "transformers",
        reason=str(Unsupported(list(obstacles))),
        parameters=0 if is_quantized else parameters,
        context=_first_count(text, "max_position_embeddings", "n_positions"),
        sizes={"none": as_stored(file_bytes, file_bytes)} if is_quantized else {"none": Sizes(floats, floats)} | packed,
        cache_values=2 * kv_width * _first_count(text, "num_hidden_layers", "n_layer"),
    )


def _first_count(values: dict[str, Any], *keys: str) -> int:
    return next((value for key in keys if type(value := values.get(key)) is int and 0 < value < 1 << 31), 0)


def _count_parameters(files: Sequence[Path]) -> int:
    with suppress(ChatuiError):
        tensors = [tensor for file in files if file.suffix == ".safetensors" for tensor in list_tensors(file).values()]
        return sum(math.prod(tensor.shape) for tensor in tensors)
    return 0
