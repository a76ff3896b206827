"""What `chatui quantize` does: export a model, then compare its predictions with the original's."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from chatui.engines.backends.native.loader import open_engine
from chatui.engines.bench import quality
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.planning.machine import this_machine
from chatui.engines.planning.planner import make_plan
from chatui.engines.planning.profile_reader import from_files
from chatui.engines.quantization.checkpoint_writer import Lut
from chatui.engines.quantization.export import export
from chatui.engines.sources.model_files import ModelFiles, files_at

MEASURED_TOKENS = 1024


@dataclass(frozen=True)
class Outcome:
    source_bytes: int
    written_bytes: int
    quality: quality.Quality | None
    """None if the original does not fit in memory."""


def quantize(name: str, folder: Path, target: Lut | str, options: LoadOptions, monitor: Monitor) -> Outcome:
    original = export(name, folder, target, options, monitor)
    return Outcome(
        source_bytes=sum(path.stat().st_size for path in original.weight_sources),
        written_bytes=sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        quality=_measure(original, files_at(folder.resolve()), options, monitor),
    )


def _measure(
    original: ModelFiles, quantized: ModelFiles, options: LoadOptions, monitor: Monitor
) -> quality.Quality | None:
    profile = from_files(original)
    ids = quality.evaluation_tokens(original.tokenizer, MEASURED_TOKENS)
    ids = [token for token in ids if token < profile.vocabulary][: profile.context]
    options = replace(options, context=max(len(ids), 16), device="cpu", bf16=None, ignore_memory=True)
    unquantized = replace(options, quant="none")
    plan = make_plan(profile, this_machine(options), unquantized)
    logprob_bytes = 4 * len(ids) * profile.vocabulary
    if plan.total + logprob_bytes > plan.free_bytes:
        monitor.notice("The quality was not measured, because the original model does not fit in memory.")
        return None
    with closing(open_engine(original, unquantized, monitor)) as engine:
        truth = list(quality.log_probabilities(engine, ids, monitor))
    with closing(open_engine(quantized, options, monitor)) as engine:
        return quality.compare(truth, engine, ids, monitor)
