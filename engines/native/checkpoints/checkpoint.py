"""A model on disk that the native engine can run: its architecture, and its tensors checked against that."""

import re
from collections.abc import Callable
from pathlib import Path

from chatui.engines.files import damaged
from chatui.engines.formats.entries import Entry, Shape
from chatui.engines.native.architecture import Architecture, Unsupported
from chatui.engines.native.checkpoints.regrouping import regroup
from chatui.engines.native.decoder import take_inventory
from chatui.kernels.layouts import Floats, Matrix

_FAULTS_SHOWN = 5
# Old checkpoints store their RoPE tables, and some store keys and values for layers that use another layer's.
_LEFTOVERS = re.compile(r"rotary_emb\.|self_attn\.[kv]_(proj|norm)\.weight")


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
        unused = {
            within[2]
            for name in self.entries.keys() - shapes.keys()
            if (within := re.fullmatch(r"model\.layers\.(\d{1,9})\.(.*)", name))
            and int(within[1]) < self.model.layers
            and not _LEFTOVERS.search(name)
        }
        if unused:
            raise Unsupported([f"it has no use for each layer's {', '.join(sorted(unused)[:_FAULTS_SHOWN])}"])


def _fault(entry: Entry | None, shape: Shape) -> str | None:
    if entry is None:
        return "is missing"
    return entry.fault or (None if entry.shape == shape else f"is {list(entry.shape)}, not {list(shape)}")
