"""Writes a model as a quantized folder that `formats/packed.py` reads, one matrix at a time."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import damaged
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.packed import LUT_BLOCK, OWN_METHOD, OWN_VERSIONS, PACKED, SETTINGS_FILE, join_codes
from chatui.engines.formats.safetensors import write_shards
from chatui.engines.models.checkpoints import Checkpoint
from chatui.engines.models.weights import Expanded
from chatui.engines.quantization.bit_widths import UNIFORM_INT4, bit_widths
from chatui.engines.quantization.kmeans import fit_lut
from chatui.engines.quantization.packing import packed_matrices
from chatui.engines.sources.model_files import ModelFiles
from chatui.kernels.layouts import Array, Dense, widen

_MODEL_FILES = ("config.json", "generation_config.json", "LICENSE*")
_TEXT_FILES = ("tokenizer*", "vocab.*", "merges.txt", "*.model", "*_tokens*.json", "chat_template.*")

Tensors = Iterator[tuple[str, Array]]


@dataclass(frozen=True)
class Lut:
    bits: int
    scale_rule: str


def write_checkpoint(
    files: ModelFiles, checkpoint: Checkpoint, target: Lut | str, folder: Path, options: LoadOptions, monitor: Monitor
) -> None:
    """`target` is a LUT format, `int4` or `int8`."""
    settings: dict[str, Any] = {}
    unpacked = dict.fromkeys(checkpoint.tensor_info.shapes)

    def own_tensors(quant: str) -> Tensors:
        settings.update(quant_method=OWN_METHOD, version=OWN_VERSIONS[quant], matrices={})
        for name, matrix in packed_matrices(files, checkpoint, quant, options, monitor):
            module = name.removesuffix(".weight")
            settings["matrices"][module] = {"columns": matrix.columns, "bits": matrix.bits, "group": matrix.group}
            if matrix.rotation:
                settings["matrices"][module]["rotation"] = matrix.rotation
            del unpacked[name]
            yield module + PACKED, join_codes(matrix.codes(), matrix.bits)
            for suffix, factors in (("scales", matrix.scales()), ("offsets", matrix.offsets())):
                if factors is not None:
                    yield f"{module}.{suffix}", _finite(factors, name, files)

    def lut_tensors(lut: Lut) -> Tensors:
        settings.update(quant_method="nonlinear", bits=lut.bits, block_size=LUT_BLOCK)
        settings.update(relative_scale=lut.scale_rule, num_centroids=1 << lut.bits)
        shapes = _lut_matrices(files, checkpoint, monitor)
        for done, (name, shape) in enumerate(shapes.items()):
            monitor.report(Progress("Fitting centroids", done, len(shapes)))
            values = _finite(Expanded(checkpoint).matrix(name, *shape).values, name, files)
            fitted, module = fit_lut(values, lut.bits, lut.scale_rule), name.removesuffix(".weight")
            del unpacked[name]
            yield module + PACKED, fitted.packed
            yield f"{module}.scales", fitted.scales
            yield f"{module}.centroids", fitted.centroids

    def all_tensors() -> Tensors:
        yield from lut_tensors(target) if isinstance(target, Lut) else own_tensors(target)
        for name in unpacked:
            if isinstance(stored := checkpoint.entries[name].read(), Dense):
                yield name, (stored.with_width(True) if name in checkpoint.tensor_info.matrices else stored).values

    write_shards(folder, all_tensors())
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")
    _copy(files.path, _MODEL_FILES, folder)
    # A trainer's output may take its tokenizer from another folder, and still have a template of its own.
    _copy(files.tokenizer_folder or files.path, _TEXT_FILES, folder)
    _copy(files.adapter or files.path, ("chat_template.*",), folder)


def _copy(origin: Path, patterns: tuple[str, ...], folder: Path) -> None:
    for path in {path for pattern in patterns for path in origin.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)


def _lut_matrices(files: ModelFiles, checkpoint: Checkpoint, monitor: Monitor) -> dict[str, tuple[int, int]]:
    """Those that int4 would take too, if their rows are whole blocks."""
    shapes = checkpoint.tensor_info.matrices
    widths = bit_widths(checkpoint.arch, shapes, "int4", can_mix=False)
    wanted = {name: shapes[name] for name, width in widths.items() if width == UNIFORM_INT4}
    fitting = {name: shape for name, shape in wanted.items() if shape[1] % LUT_BLOCK == 0}
    if not fitting:
        raise ChatuiError(f"No matrix of {files.name} has rows in whole blocks of {LUT_BLOCK}. Use --format int4.")
    if left := len(wanted) - len(fitting):
        monitor.notice(f"{left} matrices stay in 16 bits, because their rows are not whole blocks of {LUT_BLOCK}.")
    return fitting


def _finite(values: Array, name: str, files: ModelFiles) -> Array:
    if not np.isfinite(widen(values)).all():
        raise damaged(files.path, f"{name} holds values that are not finite")
    return values
