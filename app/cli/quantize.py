"""`chatui quantize`: write a model as a quantized checkpoint."""

import shlex
import sys

import click

from chatui.app import formatting
from chatui.app.cli import completion
from chatui.app.cli.options import given
from chatui.app.cli.reporter import Reporter
from chatui.app.config import layer, read_config
from chatui.engines.bench.quantized_export import Outcome, quantize
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.paths import user_path
from chatui.engines.core.progress import Monitor
from chatui.engines.quantization.checkpoint_writer import Lut
from chatui.engines.quantization.kmeans import SCALE_RULES

FORMATS = ("int4", "int8", "lut")
# By the mean KL divergence that each stays under.
VERDICTS = {0.02: "close to the original", 0.15: "a small loss", 0.5: "a clear loss"}


@click.command("quantize")
@click.argument("model", shell_complete=completion.models)
@click.option(
    "-o", "--output", required=True, metavar="DIR", shell_complete=completion.files, help="A new or empty folder."
)
@click.option(
    "--format", "kind", type=click.Choice(FORMATS, case_sensitive=False), help="Default: int4; with --bits, lut."
)
@click.option("--bits", type=click.Choice(["1", "2", "4", "8"]), help="Bits for each weight of a LUT. Default: 4.")
@click.option(
    "--scale",
    type=click.Choice(list(SCALE_RULES), case_sensitive=False),
    help="What a LUT's blocks are scaled by. Default: absmean up to 2 bits, then absmax.",
)
@click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="Compute threads.")
@click.option("--cache-dir", metavar="FOLDER", help="Folder for packed models and other caches.")
def quantize_command(
    model: str, output: str, kind: str | None, bits: str | None, scale: str | None, **flags: object
) -> None:
    """Write MODEL, a Hub id or a folder, as a quantized checkpoint, and measure the quality lost."""
    kind = kind or ("lut" if bits or scale else "int4")
    if kind != "lut" and (scale or bits not in (None, kind[-1])):
        raise click.UsageError(f"--bits and --scale go with --format lut, not {kind}.")
    width = int(bits or 4)
    target = Lut(width, scale or ("absmean" if width <= 2 else "absmax")) if kind == "lut" else kind
    settings = layer(read_config(), given(flags)).load_options()
    options, folder = LoadOptions(threads=settings.threads, cache_dir=settings.cache_dir), user_path(output)
    reporter = Reporter(sys.stderr)
    monitor = Monitor(reporter)
    if width <= 2:
        monitor.notice(
            f"Warning: at {formatting.count(width, 'bit')} a model must have been trained for it. "
            "An ordinary model will talk nonsense; use 4 or 8 bits for it."
        )
    try:
        outcome = quantize(model, folder, target, options, monitor)
    finally:
        reporter.wipe()
    click.echo(_report(outcome, str(folder)))


def _report(outcome: Outcome, folder: str) -> str:
    lines = [f"Wrote {folder}: {formatting.size(outcome.written_bytes)}, from {formatting.size(outcome.source_bytes)}."]
    if quality := outcome.quality:
        verdict = next((words for limit, words in VERDICTS.items() if quality.mean_kl < limit), "badly damaged")
        lines.append(
            f"Quality: {verdict}. Over {quality.tokens:,} tokens, the mean KL divergence is {quality.mean_kl:.4f} "
            f"and {quality.same_top_token:.1%} of the likeliest tokens are the same."
        )
    return "\n".join([*lines, f"Open it with: chatui {shlex.quote(folder)}"])
