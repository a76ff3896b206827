"""From a model's name to a quantized folder that is whole or absent, and what the quantizing cost in quality."""

import os
import shutil
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from chatui.engines.backends.native.loader import open_engine
from chatui.engines.bench import quality
from chatui.engines.core.contract import ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware.cores_and_memory import available_memory
from chatui.engines.models.architecture import Unsupported
from chatui.engines.models.checkpoints import Checkpoint, open_checkpoint
from chatui.engines.planning.planner import WORKING_BYTES, weight_bytes
from chatui.engines.quantization.checkpoint_writer import Lut, write_checkpoint
from chatui.engines.sources.resolve import resolve
from chatui.engines.sources.tokenizer_files import read_tokenizer

MEASURED_TOKENS = 1024


@dataclass(frozen=True)
class Outcome:
    source_bytes: int
    written_bytes: int
    quality: quality.Quality | None


def quantize(name: str, folder: Path, target: Lut | str, options: LoadOptions, monitor: Monitor) -> Outcome:
    try:
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise ChatuiError(f"{folder} exists and is not an empty folder. Name a new one with -o.")
        source, options = resolve(name, options, monitor)
        checkpoint = _open_original(source)
        ids = quality.evaluation_tokens(read_tokenizer(source.path, options), MEASURED_TOKENS)
        folder = folder.resolve()
        partial = folder.with_name(f"{folder.name}.{os.urandom(4).hex()}.partial")
        partial.mkdir(parents=True)
        try:
            write_checkpoint(source, checkpoint, target, partial, options, monitor)
            if folder.exists():  # Filled rather than replaced, since it may be a shell's current folder.
                for path in sorted(partial.iterdir(), key=lambda path: path.name == "config.json"):
                    shutil.move(path, folder)
            else:
                partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise ChatuiError(f"Cannot write {folder}: {error.strerror}. Name another folder with -o.") from error
    ids = [token for token in ids if token < checkpoint.model.vocabulary][: checkpoint.model.max_context]
    return Outcome(
        source_bytes=sum(path.stat().st_size for path in checkpoint.files),
        written_bytes=sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        quality=_measure(source, checkpoint, folder, ids, options, monitor),
    )


def _open_original(source: ModelSource) -> Checkpoint:
    advice = "Give the folder or Hub id of the original safetensors."
    if source.path.is_file():
        raise ChatuiError(f"{source.name} is a single file, which chatui does not quantize. {advice}")
    try:
        checkpoint = open_checkpoint(source.path, source.adapter)
    except Unsupported as error:
        raise ChatuiError(f"{error} Only its models can be written quantized; try --quant when you load it.") from error
    if stored := checkpoint.inventory.stored_quant:
        raise ChatuiError(f"{source.name} is already quantized ({stored}). {advice}")
    return checkpoint


def _measure(
    source: ModelSource, original: Checkpoint, folder: Path, ids: list[int], options: LoadOptions, monitor: Monitor
) -> quality.Quality | None:
    options = replace(options, context=max(len(ids), 16), device="cpu", bf16=None)
    truth_bytes = 4 * len(ids) * original.model.vocabulary
    if weight_bytes(original.inventory, "none", True) + truth_bytes + WORKING_BYTES > available_memory():
        monitor.notice("The quality was not measured, because the original model does not fit in memory.")
        return None
    with closing(open_engine(source, replace(options, quant="none"), monitor)) as engine:
        truth = list(quality.log_probabilities(engine, ids, monitor))
    with closing(open_engine(ModelSource(str(folder), folder), options, monitor)) as engine:
        return quality.compare(truth, engine, ids, monitor)
