"""A folder of safetensors files as a checkpoint: plain, BitNet, LUT, or quantized by chatui or another tool."""

import re
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from chatui.engines.formats.bitnet import take_ternary_entries
from chatui.engines.formats.lazy_tensor import LazyTensor, float_entry
from chatui.engines.formats.packed import PACKED, take_packed_entries
from chatui.engines.formats.prequantized import quantization_method
from chatui.engines.formats.safetensors import StoredTensor
from chatui.engines.models.architecture import Architecture, Unsupported, inspect_config
from chatui.engines.models.checkpoints.checkpoint import Checkpoint, remove_norm_offset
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
    # The rest are MLX's.
    r"(experts\.)?switch_(mlp|glu)\.": "experts.",
    r"experts\.fc1": "experts.up_proj",
    r"experts\.fc2": "experts.down_proj",
    "embed_q": "k_b_proj",
    "unembed_out": "v_b_proj",
}
_MTP_RENAMES = {
    r"layers\.0": "",
    "fc": "eh_proj.",
    "pre_fc_norm_embedding": "enorm.",
    "pre_fc_norm_hidden": "hnorm.",
    "norm": "shared_head.norm.",
}
T = TypeVar("T")


def open_folder(files: ModelFiles) -> Checkpoint:
    folder = files.folder
    arch, unsupported = inspect_config(files.config, folder / "config.json")
    if not files.is_safetensors:
        unsupported.append("the weights are not in safetensors files")
    if arch is None or unsupported:
        raise Unsupported(unsupported)
    stored, entries, notices = dict(files.tensors), dict[str, LazyTensor](), tuple[str, ...]()
    quant: str | None = None
    if not arch.bitnet and _has_foreign_codes(files):
        from chatui.engines.formats.quantized import take_quantized  # Most loads do not pay for it.

        if found := take_quantized(stored, files.config):
            quant, entries, notices = found.name, _renamed(found.entries, arch), found.notices
    tensors = _renamed(stored, arch)
    if arch.tied and _has_own_head(tensors):
        arch = replace(arch, tied=False)
    if arch.bitnet:
        quant, entries = "ternary", take_ternary_entries(tensors, arch.bitnet)
    elif not quant:
        quant, entries = take_packed_entries(folder, tensors)
    entries |= {name: float_entry(tensor) for name, tensor in tensors.items()}
    if (quant or files.adapter) and EMBEDDING in entries:  # The config leaves their added tokens out.
        arch = replace(arch, vocabulary=entries[EMBEDDING].shape[0] or arch.vocabulary)
    restore = remove_norm_offset if _is_mlx_delta_net(tensors) else None
    return Checkpoint(folder, files.weight_sources, arch, entries, quant=quant, notices=notices, restore=restore)


def _renamed(by_name: Mapping[str, T], arch: Architecture) -> dict[str, T]:
    mtp = {rf"^(model\.)?mtp\.{old}\.": f"model.layers.{arch.layers}.{new}" for old, new in _MTP_RENAMES.items()}
    renames = [(re.compile(old), new) for old, new in {**mtp, **FAMILIES[arch.family].renames, **_RENAMES}.items()]
    renamed = {}
    for name, value in by_name.items():
        for pattern, replacement in renames:
            name = pattern.sub(replacement, name)
        renamed[name] = value
    return renamed


def _has_foreign_codes(files: ModelFiles) -> bool:
    """ModelOpt may keep its settings in a file of its own."""
    return bool(quantization_method(files.config)) or (files.folder / "hf_quant_config.json").exists()


def _is_mlx_delta_net(tensors: dict[str, StoredTensor]) -> bool:
    """MLX's converter moves the convolutions' last axis, and that is the only sign that it has changed the norms."""
    shapes = (tensor.shape for name, tensor in tensors.items() if name.endswith("linear_attn.conv1d.weight"))
    return any(len(shape) == 3 and shape[1] > 1 for shape in shapes)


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
