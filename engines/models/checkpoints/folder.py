"""A folder of safetensors files as a checkpoint: plain, BitNet, LUT or quantized by chatui."""

import re

import numpy as np
from msgspec.structs import replace

from chatui.engines.formats.bitnet import take_ternary_entries
from chatui.engines.formats.lazy_tensor import float_entry
from chatui.engines.formats.packed import PACKED, take_packed_entries
from chatui.engines.formats.safetensors import StoredTensor
from chatui.engines.models.architecture import Unsupported, inspect_config
from chatui.engines.models.checkpoints.checkpoint import Checkpoint
from chatui.engines.models.decoder import EMBEDDING, HEAD
from chatui.engines.models.families import FAMILIES
from chatui.engines.sources.model_files import ModelFiles
from chatui.kernels.layouts import widen

_RENAMES = {
    r"^(model\.)?language_model\.(model\.)?(?!model\.|lm_head)": "model.",
    r"^(model\.)?language_model\.lm_head": "lm_head",
    r"^(?=embed_tokens|layers\.|norm\.)": "model.",
    r"(?<=_proj)$": ".weight",  # Stacked experts are bare parameters.
    r"mlp\.shared_experts?\.": "mlp.",
}


def open_folder(files: ModelFiles) -> Checkpoint:
    folder = files.folder
    arch, unsupported = inspect_config(files.config, folder / "config.json")
    if not files.is_safetensors:
        unsupported.append("the weights are not in safetensors files")
    if arch is None or unsupported:
        raise Unsupported(unsupported)
    renames = [(re.compile(old), new) for old, new in {**FAMILIES[arch.family].renames, **_RENAMES}.items()]
    tensors = {}
    for name, tensor in files.tensors.items():
        for pattern, replacement in renames:
            name = pattern.sub(replacement, name)
        tensors[name] = tensor
    if arch.tied and _has_own_head(tensors):
        arch = replace(arch, tied=False)
    quant: str | None
    if arch.bitnet:
        quant, entries = "ternary", take_ternary_entries(tensors, arch.bitnet)
    else:
        quant, entries = take_packed_entries(folder, tensors)
    entries |= {name: float_entry(tensor) for name, tensor in tensors.items()}
    if (quant or files.adapter) and EMBEDDING in entries:  # The config leaves their added tokens out.
        arch = replace(arch, vocabulary=entries[EMBEDDING].shape[0] or arch.vocabulary)
    return Checkpoint(folder, files.weight_sources, arch, entries, quant=quant)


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
