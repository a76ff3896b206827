"""A model on disk that the native engine can run: its architecture, and its tensors checked against that."""

import re
from collections.abc import Callable
from pathlib import Path

from chatui.engines.core.files import damaged
from chatui.engines.formats.entries import Entry, Shape
from chatui.engines.models.architecture import Architecture, Unsupported
from chatui.engines.models.checkpoints.regrouping import regroup
from chatui.engines.models.decoder import take_inventory
from chatui.engines.models.specs import AttentionSpec
from chatui.kernels.layouts import Floats, Matrix

_FAULTS_SHOWN = 5


class Checkpoint:
    """Meets `Weights`. `notices` are for the user who loads it as it is stored."""

    def __init__(
        self,
        path: Path,
        files: list[Path],
        model: Architecture,
        entries: dict[str, Entry],
        *,
        quant: str | None = None,
        notices: tuple[str, ...] = (),
        restore: Callable[[dict[str, Entry], Architecture], None] | None = None,
    ) -> None:
        """`restore` undoes a format's own changes to the tensors, once they are regrouped."""
        self.path, self.files, self.model, self.notices = path, files, model, notices
        inventory = self.inventory = take_inventory(model)
        self.entries = regroup(entries, model, inventory.shapes)
        if restore:
            restore(self.entries, model)
        self._check(inventory.shapes)
        inventory.packed_bytes = {
            name: size for name in inventory.matrices if (size := self.entries[name].packed_bytes)
        }
        inventory.stored_quant = quant if inventory.packed_bytes else None

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        return self.entries[name].read()

    def values(self, name: str, shape: Shape) -> Floats:
        return self.entries[name].read().expand()

    def _check(self, shapes: dict[str, Shape]) -> None:
        if faults := [f"{name} {fault}" for name in shapes if (fault := _fault(self.entries.get(name), shapes[name]))]:
            more = f"; and {len(faults) - _FAULTS_SHOWN} more" if len(faults) > _FAULTS_SHOWN else ""
            described = "config.json" if self.path.is_dir() else "its header"
            raise damaged(self.path, f"its weights do not match {described}: {'; '.join(faults[:_FAULTS_SHOWN])}{more}")
        within_layers = (
            re.fullmatch(r"model\.layers\.(\d{1,9})\.(.*)", name) for name in self.entries.keys() - shapes.keys()
        )
        unused = {
            found[2] for found in within_layers if found and not _is_leftover(self.model, int(found[1]), found[2])
        }
        if unused:
            raise Unsupported([f"it has no use for each layer's {', '.join(sorted(unused)[:_FAULTS_SHOWN])}"])


def _fault(entry: Entry | None, shape: Shape) -> str | None:
    if entry is None:
        return "is missing"
    return entry.fault or (None if entry.shape == shape else f"is {list(entry.shape)}, not {list(shape)}")


def _is_leftover(model: Architecture, layer: int, name: str) -> bool:
    """Files may hold RoPE tables, layers beyond the decoder, and keys and values of a layer that borrows them."""
    if layer >= model.layers or "rotary_emb." in name:
        return True
    mixer = model.layer_specs[layer].mixer
    borrows = isinstance(mixer, AttentionSpec) and mixer.cache_of not in (None, layer)
    return borrows and name.startswith(("self_attn.k_", "self_attn.v_"))
