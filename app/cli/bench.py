"""`chatui bench`: a model's speed and quality, alone or in turns with other engines."""

import json
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import click
import psutil

from chatui.app.benchmark import PARTS, measure_app
from chatui.app.cli import completion
from chatui.app.cli.bench_report import Report, describe
from chatui.app.cli.bench_startup import as_flags, measure_startup, peak_memory
from chatui.app.cli.options import given, loading_options
from chatui.app.cli.reporter import Reporter
from chatui.app.config import layer, read_config
from chatui.app.logs import stderr_to_log
from chatui.engines.bench import quality
from chatui.engines.bench.contenders import Contender, Feedable
from chatui.engines.bench.llama_cpp_peer import LlamaCppEngine, import_llama_cpp, llama_cpp_contenders
from chatui.engines.bench.peer_file import peer_file
from chatui.engines.bench.random_weights import LAYOUTS
from chatui.engines.bench.shapes import SHAPES, random_engine, shape_config
from chatui.engines.bench.speculation import measure_speculation
from chatui.engines.bench.speed import OURS, Workload, measure_speed, measure_step_costs, profile
from chatui.engines.core.contract import Engine, EngineInfo
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.paths import cache_folder
from chatui.engines.core.progress import Monitor
from chatui.engines.loader import load
from chatui.engines.model import LocalModel, require_local
from chatui.engines.sources.locate import locate

COUNT = click.IntRange(min=1)


@dataclass(frozen=True)
class BenchJob:
    work: Workload
    against: tuple[str, ...]
    gguf: Path | None
    quality: bool
    speculation: bool
    profile: bool
    options: LoadOptions
    monitor: Monitor


@click.command("bench")
@click.argument("model", required=False, shell_complete=completion.models)
@click.option("--against", multiple=True, type=click.Choice(["llama.cpp", "transformers"]), help="A peer. Repeatable.")
@click.option("--gguf", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="The file llama.cpp runs.")
@click.option("--depth", multiple=True, type=click.IntRange(min=0), help="Decode after this many tokens. Repeatable.")
@click.option("--prompt-tokens", default=Workload.prompt_tokens, type=COUNT, show_default=True, help="For prefill.")
@click.option("--decode-tokens", default=Workload.decode_tokens, type=COUNT, show_default=True, help="For decode.")
@click.option("--step-tokens", multiple=True, type=COUNT, help="Also time a step of this many tokens. Repeatable.")
@click.option("--rounds", default=Workload.rounds, type=COUNT, show_default=True, help="Turns that each engine gets.")
@click.option("--quality", is_flag=True, help="Also compare predictions with those of float32.")
@click.option("--speculation", is_flag=True, help="Also time whole replies with and without speculation.")
@click.option("--profile", is_flag=True, help="Also show the time in each operation.")
@click.option(
    "--random-weights", type=click.Choice(list(SHAPES), case_sensitive=False), help="A shape instead of MODEL."
)
@click.option("--layout", type=click.Choice(list(LAYOUTS)), help="How the random weights are stored.")
@click.option("--app", is_flag=True, help="Measure the app instead, in a pseudo-terminal.")
@click.option("--part", multiple=True, type=click.Choice(list(PARTS)), help="Only this part of --app. Repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@loading_options
def bench_command(
    model: str | None, random_weights: str | None, layout: str | None, as_json: bool, **flags: Any
) -> None:
    """Measure MODEL: prefill, decode, the time to the first token, and memory."""
    work = Workload(
        depths=flags.pop("depth") or (0,),
        **{key: flags.pop(key) for key in ("prompt_tokens", "decode_tokens", "step_tokens", "rounds")},
    )
    parts = {key: flags.pop(key) for key in ("against", "gguf", "quality", "speculation", "profile")}
    app, app_parts = flags.pop("app"), flags.pop("part")
    if bool(model) == bool(random_weights):
        raise click.UsageError("Name a MODEL, or a shape with --random-weights.")
    if random_weights and (parts["quality"] or parts["speculation"] or "llama.cpp" in parts["against"]):
        raise click.UsageError("--quality, --speculation and --against llama.cpp need a real model.")
    if (layout and not random_weights) or (parts["gguf"] and "llama.cpp" not in parts["against"]):
        raise click.UsageError("--layout goes with --random-weights, and --gguf with --against llama.cpp.")
    options = layer(read_config(), given(flags)).load_options()
    if app or app_parts:
        if not model or any(parts.values()):
            raise click.UsageError("--app takes a MODEL and the loading flags only.")
        _bench_app(model, options, app_parts or tuple(PARTS), as_json)
        return
    with stderr_to_log() as stderr:
        reporter = Reporter(stderr)
        job = BenchJob(work=work, options=options, monitor=Monitor(reporter), **parts)
        try:
            report = _bench_model(model, job) if model else _bench_shape(str(random_weights), layout, job)
        finally:
            reporter.wipe()
    click.echo(json.dumps(asdict(report)) if as_json else "\n".join(describe(report)))


def _bench_app(model: str, options: LoadOptions, parts: tuple[str, ...], as_json: bool) -> None:
    figures = measure_app(model, as_flags(replace(options, cache_dir=None)), parts, cache_folder(options.cache_dir))
    if as_json:
        click.echo(json.dumps({"model": model, "figures": [figure._asdict() for figure in figures]}))
        return
    for figure in figures:
        click.echo(f"{figure.name}: {figure.value:.1f} {figure.unit} ({figure.note})")


def _bench_shape(shape: str, layout: str | None, job: BenchJob) -> Report:
    with closing(random_engine(shape, job.options, layout, job.monitor)) as engine:
        report = Report(f"{shape} (random weights)", engine.info, job.work.rounds)
        engine.feed([0], "last")
        report.peak_memory_bytes = peak_memory(psutil.Process())
        _time(engine, _transformers(shape_config(shape), engine.info, job), report, job)
    return report


def _bench_model(name: str, job: BenchJob) -> Report:
    if "llama.cpp" in job.against:
        import_llama_cpp()  # Fails now rather than after a long load.
    with require_local(load(name, job.options, job.monitor)) as model:
        report = Report(model.name, model.info, job.work.rounds)
    # The first load has filled the cache. It is closed, so that a large model is never in memory twice.
    report.startup = measure_startup(name, job.options, job.work.rounds, job.monitor)
    report.peak_memory_bytes = report.startup.peak_memory_bytes
    path = locate(name, job.monitor).path
    gguf = _llama_cpp_file(path, report.engine, job) if "llama.cpp" in job.against else None

    with require_local(load(name, job.options)) as model:
        if job.speculation:  # First, as the rest feeds the engine behind the model's back.
            report.speculation = measure_speculation(model, job.work.rounds, job.monitor)
        peers = _transformers(path, model.info, job)
        if gguf:
            peers += llama_cpp_contenders(*gguf, model.info, job.work.context)
            report.peer_weight_bytes[f"llama.cpp {gguf[1]}"] = LlamaCppEngine(
                gguf[0], model.info, 16, False
            ).weight_bytes
        _time(model.engine, peers, report, job)
        peers.clear()
        if job.quality:
            report.quality = _quality(model, gguf, job)
    return report


def _time(engine: Engine, peers: list[Contender], report: Report, job: BenchJob) -> None:
    if job.profile:
        profile(engine, replace(job.work, prompt_tokens=1, decode_tokens=1, depths=(0,)))  # Refuses early if it must.
    report.speeds = measure_speed(engine, peers, job.work, job.monitor)
    report.step_costs = measure_step_costs(engine, job.work, job.monitor)
    if job.profile:
        report.profile = profile(engine, job.work)


def _transformers(model: Path | dict[str, Any], ours: EngineInfo, job: BenchJob) -> list[Contender]:
    if "transformers" not in job.against:
        return []
    from chatui.engines.bench.transformers_peer import transformers_contenders

    return list(transformers_contenders(model, ours))


def _llama_cpp_file(path: Path, ours: EngineInfo, job: BenchJob) -> tuple[Path, str]:
    if job.gguf or path.is_file():
        return job.gguf or path, "GGUF"
    return peer_file(path, ours.quant, cache_folder(job.options.cache_dir) / "bench", job.monitor)


def _quality(model: LocalModel, gguf: tuple[Path, str] | None, job: BenchJob) -> dict[str, quality.Quality]:
    ids = quality.evaluation_tokens(model.tokenizer, model.info.context)
    in_float32 = replace(job.options, quant="none", bf16=False, context=len(ids))
    with require_local(load(model.name, in_float32, job.monitor)) as full:
        truth = list(quality.log_probabilities(full.engine, ids, job.monitor))
    engines: dict[str, Feedable] = {OURS: model.engine}
    if gguf:
        engines[f"llama.cpp {gguf[1]}"] = LlamaCppEngine(gguf[0], model.info, len(ids), flash_attention=False)
    return {name: quality.compare(truth, engine, ids, job.monitor) for name, engine in engines.items()}
