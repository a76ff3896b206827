"""`chatui bench`: a model's speed and quality, alone or in turns with other engines."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from chatui.app.benchmark import PARTS, measure_app
from chatui.app.cli import completion
from chatui.app.cli.bench_job import NAMED_PEERS, BenchJob, bench_model, bench_shape
from chatui.app.cli.bench_report import describe
from chatui.app.cli.bench_startup import as_flags
from chatui.app.cli.options import given, loading_options
from chatui.app.cli.reporter import Reporter
from chatui.app.config import layer, read_config
from chatui.app.logs import stderr_to_log
from chatui.engines.bench.kv_cache import DECODE_DEPTH
from chatui.engines.bench.llama_bench import read_help
from chatui.engines.bench.random_weights import LAYOUTS
from chatui.engines.bench.shapes import SHAPES
from chatui.engines.bench.speed import Workload
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.paths import cache_folder, user_path
from chatui.engines.core.progress import Monitor

COUNT = click.IntRange(min=1)


class _Peer(click.Choice[str]):
    """One of the choices, or the path of a llama-bench program."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value not in self.choices:
            try:
                read_help(user_path(value))
            except ChatuiError as error:
                self.fail(str(error), param, ctx)
        return str(value)


@click.command("bench")
@click.argument("model", required=False, shell_complete=completion.models)
@click.option(
    "--against",
    multiple=True,
    type=_Peer(NAMED_PEERS),
    shell_complete=completion.one_of(NAMED_PEERS, or_file=True),
    metavar="llama.cpp|transformers|PATH",
    help="A peer, or the path of any llama-bench program. Repeatable.",
)
@click.option("--gguf", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="The file llama.cpp runs.")
@click.option("--depth", multiple=True, type=click.IntRange(min=0), help="Decode after this many tokens. Repeatable.")
@click.option("--prompt-tokens", default=Workload.prompt_tokens, type=COUNT, show_default=True, help="For prefill.")
@click.option("--decode-tokens", default=Workload.decode_tokens, type=COUNT, show_default=True, help="For decode.")
@click.option("--step-tokens", multiple=True, type=COUNT, help="Also time a step of this many tokens. Repeatable.")
@click.option("--rounds", default=Workload.rounds, type=COUNT, show_default=True, help="Turns that each engine gets.")
@click.option("--quality", is_flag=True, help="Also compare predictions with those of float32.")
@click.option("--speculation", is_flag=True, help="Also time whole replies with and without speculation.")
@click.option(
    "--model-threads",
    multiple=True,
    type=click.IntRange(2, 1024),
    help="Also count a step's tasks, barriers and serial time for this many threads. Repeatable.",
)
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
    """Measure MODEL: prefill, decode, the time to the first token, and memory.

    --parallel N also times N sequences at once, and --kv-cache int8 compares that cache with the float one.
    """
    compares_caches = flags["kv_cache"] == "int8"
    work = Workload(
        depths=flags.pop("depth") or ((0, DECODE_DEPTH) if compares_caches else (0,)),
        parallel=flags["parallel"] or 1,
        **{key: flags.pop(key) for key in ("prompt_tokens", "decode_tokens", "step_tokens", "rounds")},
    )
    parts = {key: flags.pop(key) for key in ("against", "gguf", "quality", "speculation", "profile", "model_threads")}
    app, app_parts = flags.pop("app"), flags.pop("part")
    if bool(model) == bool(random_weights):
        raise click.UsageError("Name a MODEL, or a shape with --random-weights.")
    runs_gguf = any(peer != "transformers" for peer in parts["against"])
    if random_weights and (parts["quality"] or parts["speculation"] or runs_gguf):
        raise click.UsageError("--quality, --speculation and --against llama.cpp need a real model.")
    if (layout and not random_weights) or (parts["gguf"] and not runs_gguf):
        raise click.UsageError("--layout goes with --random-weights, and --gguf with --against llama.cpp.")
    options = layer(read_config(), given(flags)).load_options()
    if app or app_parts:
        if not model or any(parts.values()):
            raise click.UsageError("--app takes a MODEL and the loading flags only.")
        _bench_app(model, options, app_parts or tuple(PARTS), as_json)
        return
    with stderr_to_log() as stderr:
        reporter = Reporter(stderr)
        job = BenchJob(work=work, options=options, monitor=Monitor(reporter), compares_caches=compares_caches, **parts)
        try:
            report = bench_model(model, job) if model else bench_shape(str(random_weights), layout, job)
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
