"""A model on disk that the native engine can run: its architecture, and its tensors checked against that."""

import re
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from chatui.engines.core.files import damaged
from chatui.engines.formats.lazy_tensor import LazyTensor, Shape
from chatui.engines.formats.tensor_views import changed
from chatui.engines.models.architecture import Architecture, Unsupported
from chatui.engines.models.checkpoints.regrouping import regroup
from chatui.engines.models.decoder import record_shapes
from chatui.engines.models.families import FAMILIES
from chatui.engines.models.specs import AttentionSpec
from chatui.kernels.layouts import Dense, Floats, Matrix

_FAULTS_SHOWN = 5
_LAYER_TENSOR = re.compile(r"model\.layers\.(\d{1,9})\.(.*)")


class Checkpoint:
    """Implements `Weights`. `notices` apply only when it is loaded at its stored quantization."""

    def __init__(
        self,
        path: Path,
        files: list[Path],
        arch: Architecture,
        entries: dict[str, LazyTensor],
        *,
        quant: str | None = None,
        notices: tuple[str, ...] = (),
        restore: Callable[[dict[str, LazyTensor], Architecture], None] | None = None,
    ) -> None:
        """`restore` undoes a format's own changes to the tensors, once they are regrouped."""
        arch, self.mtp_fault = _with_mtp(arch, entries)
        self.path, self.files, self.arch, self.notices = path, files, arch, notices
        tensor_info = self.tensor_info = record_shapes(arch)
        self.entries = regroup(entries, arch, tensor_info.shapes)
        if restore:
            restore(self.entries, arch)
        self._check_shapes(tensor_info.shapes)
        self._check_unused(tensor_info.shapes)
        tensor_info.packed_bytes = {
            name: size for name in tensor_info.matrices if (size := self.entries[name].packed_bytes)
        }
        tensor_info.stored_quant = quant if tensor_info.packed_bytes else None

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        return self.entries[name].read()

    def values(self, name: str, shape: Shape) -> Floats:
        return self.entries[name].read().expand()

    def _check_shapes(self, shapes: dict[str, Shape]) -> None:
        faults = [f"{name} {fault}" for name in shapes if (fault := _fault(self.entries.get(name), shapes[name]))]
        if faults:
            more = f"; and {len(faults) - _FAULTS_SHOWN} more" if len(faults) > _FAULTS_SHOWN else ""
            described = "config.json" if self.path.is_dir() else "its header"
            raise damaged(self.path, f"its weights do not match {described}: {'; '.join(faults[:_FAULTS_SHOWN])}{more}")

    def _check_unused(self, shapes: dict[str, Shape]) -> None:
        """A layer's tensor that the decoder does not read means maths that it does not do."""
        unused = set()
        for name in self.entries.keys() - shapes.keys():
            found = _LAYER_TENSOR.fullmatch(name)
            if found and not _is_leftover(self.arch, int(found[1]), found[2]):
                unused.add(found[2])
        if unused:
            raise Unsupported([f"unsupported tensors in its layers: {', '.join(sorted(unused)[:_FAULTS_SHOWN])}"])


def remove_norm_offset(entries: dict[str, LazyTensor], arch: Architecture) -> None:
    """For a format whose converter has added `norm_offset` to the norms' weights."""
    for name, entry in entries.items():
        if arch.norm_offset and name.endswith("norm.weight") and "linear_attn" not in name:
            entries[name] = changed(entry, lambda weight: Dense(weight.expand() - arch.norm_offset))


def _with_mtp(arch: Architecture, stored: dict[str, LazyTensor]) -> tuple[Architecture, str | None]:
    """With the MTP head, if there is one. One that does not fit is left out, with the reason."""
    prefix = f"model.layers.{arch.layers}."
    if not FAMILIES[arch.family].may_have_mtp or f"{prefix}eh_proj.weight" not in stored:
        return arch, None
    attention_layers = [index for index, _ in arch.modules(AttentionSpec)]
    if not attention_layers:
        return arch, "the model has no attention layer"
    with_head = replace(arch, mtp_layer=arch.layer_specs[attention_layers[-1]])
    shapes = record_shapes(with_head).shapes
    entries = regroup(stored, with_head, shapes)
    for name, shape in shapes.items():
        if name.startswith(prefix) and (fault := _fault(entries.get(name), shape)):
            return arch, f"{name} {fault}"
    return with_head, None


def _fault(entry: LazyTensor | None, shape: Shape) -> str | None:
    if entry is None:
        return "is missing"
    return entry.fault or (None if entry.shape == shape else f"is {list(entry.shape)}, not {list(shape)}")


def _is_leftover(arch: Architecture, layer: int, name: str) -> bool:
    """Files may hold RoPE tables, layers beyond the decoder, and k and v weights of a layer with a shared KV cache."""
    if layer >= arch.layers or "rotary_emb." in name:
        return True
    attention = arch.layer_specs[layer][0].module
    shares_cache = isinstance(attention, AttentionSpec) and attention.kv_source_layer not in (None, layer)
    return shares_cache and name.startswith(("self_attn.k_", "self_attn.v_"))
