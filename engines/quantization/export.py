"""Writes a model as a quantized folder, which is either complete or absent afterwards."""

import os
import shutil
from pathlib import Path

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.models.architecture import Unsupported
from chatui.engines.models.checkpoints import Checkpoint, open_checkpoint
from chatui.engines.quantization.checkpoint_writer import Lut, write_checkpoint
from chatui.engines.sources.model_files import GgufFiles, ModelFiles, PickleFiles
from chatui.engines.sources.resolve import resolve


def export(name: str, folder: Path, target: Lut | str, options: LoadOptions, monitor: Monitor) -> ModelFiles:
    """`target` is a LUT format, `int4` or `int8`. Returns the original model's files."""
    try:
        if folder.exists() and not _is_empty_folder(folder):
            raise ChatuiError(f"{folder} exists and is not an empty folder. Name a new one with -o.")
        files = resolve(name, options, monitor)
        checkpoint = _open_original(files)
        _ = files.tokenizer  # A damaged one is reported now, not after minutes of quantizing.
        _write_atomically(files, checkpoint, target, folder.resolve(), options, monitor)
    except OSError as error:
        raise ChatuiError(f"Cannot write {folder}: {error.strerror}. Name another folder with -o.") from error
    return files


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _open_original(files: ModelFiles) -> Checkpoint:
    advice = "Give the folder or Hub id of the original safetensors."
    if isinstance(files, GgufFiles | PickleFiles):
        raise ChatuiError(f"{files.name} is a single file, which chatui does not quantize. {advice}")
    try:
        checkpoint = open_checkpoint(files)
    except Unsupported as error:
        raise ChatuiError(f"{error} Only its models can be written quantized; try --quant when you load it.") from error
    if stored := checkpoint.tensor_info.stored_quant:
        raise ChatuiError(f"{files.name} is already quantized ({stored}). {advice}")
    return checkpoint


def _write_atomically(
    files: ModelFiles, checkpoint: Checkpoint, target: Lut | str, folder: Path, options: LoadOptions, monitor: Monitor
) -> None:
    partial = folder.with_name(f"{folder.name}.{os.urandom(4).hex()}.partial")
    partial.mkdir(parents=True)
    try:
        write_checkpoint(files, checkpoint, target, partial, options, monitor)
        if folder.exists():  # Filled rather than replaced, since it may be a shell's current folder.
            for path in sorted(partial.iterdir(), key=lambda path: path.name == "config.json"):
                shutil.move(path, folder)
        else:
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
