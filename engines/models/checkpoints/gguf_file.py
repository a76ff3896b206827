"""A GGUF file as a checkpoint: the converter's changes to the tensors are undone, without dequantizing them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chatui.engines.core import units
from chatui.engines.formats.gguf.header import Header, Tensor
from chatui.engines.formats.gguf.rare_blocks import RARE_TYPES
from chatui.engines.formats.lazy_tensor import LazyTensor, flattened, float_entry, pack_in_pieces
from chatui.engines.formats.tensor_views import changed, some_rows
from chatui.engines.models.architecture import Unsupported
from chatui.engines.models.checkpoints.checkpoint import Checkpoint, remove_norm_offset
from chatui.engines.models.checkpoints.gguf_config import ROPE_TENSORS, gguf_architecture
from chatui.engines.models.checkpoints.gguf_names import hf_name
from chatui.engines.models.families import FAMILIES
from chatui.engines.models.specs import Architecture, AttentionSpec, DeltaNetSpec
from chatui.kernels.layouts import BLOCK, Array, Dense, Floats, Matrix

# By `general.file_type`, the quantization mixes that have another name than their main block type.
_MIXES = {
    10: "Q2_K",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    18: "Q6_K",
    21: "Q2_K_S",
    22: "IQ3_XS",
    27: "IQ3_M",
    28: "IQ2_S",
    29: "IQ2_M",
    30: "IQ4_XS",
}


def gguf_checkpoint(header: Header) -> Checkpoint:
    if header.unknown_types:
        raise Unsupported([f"unsupported weights: GGUF type {kind}" for kind in sorted(header.unknown_types)[:3]])
    stored = {name: _entry(tensor) for name, tensor in header.tensors.items()}
    rope_tensors = {name: stored[name].read().expand().tolist() for name in ROPE_TENSORS if name in stored}
    arch = gguf_architecture(header, rope_tensors)
    entries = {hf_name(name, FAMILIES[arch.family].gguf): entry for name, entry in stored.items()}
    quant, notices = _quant_name(header), _notices(header)
    return Checkpoint(
        header.files[0], list(header.files), arch, entries, quant=quant, notices=notices, restore=_restore
    )


def _restore(entries: dict[str, LazyTensor], arch: Architecture) -> None:
    _restore_values(entries, arch)
    mapping = FAMILIES[arch.family].gguf
    if mapping.permutes_qk:
        for index, attention in arch.modules(AttentionSpec):
            _unpermute_qk(entries, f"model.layers.{index}.self_attn", attention)
    if mapping.tiles_value_heads:
        for index, delta_net in arch.modules(DeltaNetSpec):
            _restore_value_heads(entries, f"model.layers.{index}.linear_attn", delta_net)


def _entry(tensor: Tensor) -> LazyTensor:
    shape, blocks = flattened(tensor.shape), tensor.blocks
    if blocks is None:
        return float_entry(tensor.stored)
    if len(shape) == 1:
        return LazyTensor(shape, lambda: Dense(blocks.repack(tensor.stored.read()).expand()[0]))

    def read() -> Matrix:
        return pack_in_pieces(shape, lambda rows: blocks.repack(tensor.stored.rows(rows).read()))

    return LazyTensor(shape, read, blocks.packed_bytes(shape))


def _restore_values(entries: dict[str, LazyTensor], arch: Architecture) -> None:
    """The converter stores -exp(A_log), and adds `norm_offset` to the norms' weights."""

    def logarithm(rates: Floats) -> Floats:
        return np.log(np.maximum(-rates, np.finfo(np.float32).tiny))

    for name, entry in entries.items():
        if name.endswith(".A_log"):
            entries[name] = changed(entry, lambda rates: Dense(logarithm(rates.expand())))
    remove_norm_offset(entries, arch)


def _reorder_rows(entries: dict[str, LazyTensor], name: str, rows: int, order: Callable[[], Array]) -> None:
    if name in entries and entries[name].shape[0] == rows:
        entries[name] = some_rows(entries[name], rows, order)


def _unpermute_qk(entries: dict[str, LazyTensor], name: str, spec: AttentionSpec) -> None:
    """The file has the two elements of each rotated pair side by side; the kernels want them half a head apart."""

    def restore(tensor: str, heads: int) -> None:
        rows = heads * spec.head_size
        _reorder_rows(entries, tensor, rows, lambda: np.arange(rows).reshape(heads, -1, 2).swapaxes(1, 2).ravel())

    for kind in ("weight", "bias"):
        restore(f"{name}.q_proj.{kind}", spec.heads)
        restore(f"{name}.k_proj.{kind}", spec.kv_heads)


def _restore_value_heads(entries: dict[str, LazyTensor], name: str, spec: DeltaNetSpec) -> None:
    """The file holds each key head's first value head, then each one's second, and so on."""

    def order(size: int, before: int = 0) -> Array:
        heads = np.arange(spec.value_heads * size).reshape(-1, spec.key_heads, size).swapaxes(0, 1)
        return np.concatenate([np.arange(before), before + heads.ravel()])

    def restore(suffixes: tuple[str, ...], size: int, before: int = 0) -> None:
        for suffix in suffixes:
            _reorder_rows(entries, f"{name}.{suffix}", before + spec.value_heads * size, lambda: order(size, before))

    def restore_columns(matrix: Matrix) -> Matrix:
        size = spec.value_size
        if isinstance(matrix, Dense):
            return Dense(np.ascontiguousarray(matrix.values[:, order(size)]))
        if size % max(BLOCK, matrix.group) != 0:  # A quantization group would span two heads.
            return restore_columns(Dense(matrix.expand()))
        planes, factors = (
            matrix.planes.take(order(size // BLOCK), 1),
            matrix.factors.take(order(size // matrix.group), 1),
        )
        return replace(matrix, planes=planes, factors=factors)

    restore(("in_proj_qkv.weight", "conv1d.weight"), spec.value_size, 2 * spec.key_heads * spec.key_size)
    restore(("in_proj_z.weight",), spec.value_size)
    restore(("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias"), 1)
    if (output := f"{name}.out_proj.weight") in entries:
        entries[output] = changed(entries[output], restore_columns)


def _quant_name(header: Header) -> str | None:
    """The name of the file's mix, or else the block type that holds most of the layers' weights."""
    file_type = header.metadata.get("general.file_type")
    if isinstance(file_type, int) and file_type in _MIXES:
        return _MIXES[file_type]
    sizes: Counter[str] = Counter()
    for name, tensor in header.tensors.items():
        if tensor.blocks:
            sizes[tensor.blocks.name] += tensor.stored.nbytes if name.startswith("blk.") else 1
    return max(sizes, key=sizes.__getitem__, default=None)


def _notices(header: Header) -> tuple[str, ...]:
    tensors = header.tensors.values()
    rare = sorted({tensor.blocks.name for tensor in tensors if tensor.blocks and tensor.blocks in RARE_TYPES.values()})
    if not rare:
        return ()
    before = sum(tensor.stored.nbytes for tensor in tensors)
    after = sum(_entry(tensor).packed_bytes or tensor.stored.nbytes for tensor in tensors)
    return (
        f"{' and '.join(rare)} blocks run in the narrowest layout that holds them, "
        f"so the weights take {units.size(after)} in memory instead of {units.size(before)}.",
    )
