"""A folder of safetensors files as a checkpoint: plain, BitNet, LUT or quantized by chatui."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from chatui.engines.core.files import read_json_object
from chatui.engines.formats.bitnet import take_ternary_entries
from chatui.engines.formats.entries import float_entry
from chatui.engines.formats.packed import PACKED, take_packed_entries
from chatui.engines.formats.safetensors import StoredTensor
from chatui.engines.formats.state_dict import trained_tensors
from chatui.engines.models.architecture import Unsupported, survey
from chatui.engines.models.checkpoints.checkpoint import Checkpoint
from chatui.engines.models.decoder import EMBEDDING, HEAD
from chatui.engines.models.families import FAMILIES
from chatui.engines.sources.adapters import adapter_files
from chatui.engines.sources.folder import weight_files
from chatui.kernels.layouts import widen

_RENAMES = {
    r"^(model\.)?language_model\.(model\.)?(?!model\.|lm_head)": "model.",
    r"^(model\.)?language_model\.lm_head": "lm_head",
    r"^(?=embed_tokens|layers\.|norm\.)": "model.",
    r"(?<=_proj)$": ".weight",  # Stacked experts are bare parameters.
}


def open_folder(folder: Path, adapter: Path | None = None) -> Checkpoint:
    config, files = folder / "config.json", weight_files(folder)
    model, obstacles = survey(read_json_object(config), config)
    if any(path.suffix != ".safetensors" for path in files):
        obstacles.append("the weights are not in safetensors files")
    if model is None or obstacles:
        raise Unsupported(obstacles)
    renames = [(re.compile(old), new) for old, new in {**_RENAMES, **FAMILIES[model.family].renames}.items()]
    tensors = {}
    for name, tensor in trained_tensors(files, adapter).items():
        for pattern, replacement in renames:
            name = pattern.sub(replacement, name)
        tensors[name] = tensor
    if model.tied and _has_own_head(tensors):
        model = replace(model, tied=False)
    quant: str | None
    if model.bitnet:
        quant, entries = "ternary", take_ternary_entries(tensors, model.bitnet)
    else:
        quant, entries = take_packed_entries(folder, tensors)
    entries |= {name: float_entry(tensor) for name, tensor in tensors.items()}
    if (quant or adapter) and EMBEDDING in entries:  # The config leaves their added tokens out.
        model = replace(model, vocabulary=entries[EMBEDDING].shape[0] or model.vocabulary)
    return Checkpoint(folder, [*files, *(adapter_files(adapter) if adapter else ())], model, entries, quant=quant)


def _has_own_head(tensors: dict[str, StoredTensor]) -> bool:
    """Fine-tuning can untie a head and leave the config as it was. A head that is only a copy is not loaded."""
    if HEAD.removesuffix(".weight") + PACKED in tensors:
        return True
    if HEAD not in tensors or EMBEDDING not in tensors or tensors[HEAD].shape != tensors[EMBEDDING].shape:
        return False
    if len(tensors[HEAD].shape) != 2:
        return False
    rows = tensors[HEAD].shape[0]
    return not all(
        np.array_equal(widen(tensors[HEAD].rows(part).read()), widen(tensors[EMBEDDING].rows(part).read()))
        for part in (slice(0, min(rows, 16)), slice(max(0, rows - 512), rows))
    )
