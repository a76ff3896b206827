"""`chatui doctor`: what this machine offers, and whether the kernels are right on it."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from chatui.app import formatting
from chatui.app.cli.doctor_report import report_parts, write_report
from chatui.app.cli.options import device_option
from chatui.app.cli.reporter import Reporter
from chatui.app.config import read_config
from chatui.app.logs import log_path, stderr_to_log
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Monitor
from chatui.engines.doctor.survey import Survey, survey


@click.command("doctor")
@click.option("--check", is_flag=True, help="Run every kernel and a small model on each device, against references.")
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Check and time the GPU in under ten minutes, and write the results to this file.",
)
@device_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor_command(check: bool, report: Path | None, device: str | None, as_json: bool) -> None:
    """Report this machine's devices, memory, library versions and folders."""
    if report and as_json:
        raise click.UsageError("--report writes text, so it does not go with --json.")
    if report:
        _report(report, device or "auto")
        return
    if device and not check:
        raise click.UsageError("--device goes with --check or --report.")
    machine = _survey()
    if not as_json:
        click.echo("\n".join(f"{label:<10}{text}" for label, text in _describe(machine)))
    checked = list(_check(device or "auto", as_json)) if check else []
    if as_json:
        click.echo(json.dumps({**_json_fields(machine), "checks": checked}, default=str, indent=2))
    if failed := [result["device"] for result in checked if not result["passed"]]:
        raise ChatuiError(
            f"Checks failed on {', '.join(failed)}. Until that is mended, use another --device, "
            "or set CHATUI_KERNELS=torch."
        )


def _report(path: Path, asked: str) -> None:
    with stderr_to_log() as stderr:
        from chatui.engines.doctor.checks import devices_to_check

        reporter = Reporter(stderr)
        monitor = Monitor(reporter)
        device = max(devices_to_check(asked, monitor), key=lambda each: (each.name != "cpu", each.free_bytes))
        parts = list(report_parts(device.name, device.free_bytes))
        try:
            failed = write_report(path, parts, monitor)
        finally:
            reporter.wipe()
    if failed:
        raise ChatuiError(f"{len(failed)} of {len(parts)} parts failed on {device.name}. {path} has their messages.")
    click.echo(f"All {len(parts)} parts passed on {device.name}. The report is in {path}.")


def _survey() -> Survey:
    """A broken config file is something to report, not a reason to report nothing."""
    try:
        cache_dir, faults = read_config().values.get("cache_dir"), []
    except ChatuiError as error:
        cache_dir, faults = None, [str(error)]
    with stderr_to_log():  # llama.cpp lists its devices there.
        machine = survey(str(cache_dir) if cache_dir else None)
    machine.problems.extend(faults)
    machine.folders["log"] = log_path()
    return machine


def _json_fields(machine: Survey) -> dict[str, Any]:
    """Scripts know the GPUs as `cards`."""
    return {"cards" if name == "gpus" else name: value for name, value in asdict(machine).items()}


def _describe(machine: Survey) -> Iterator[tuple[str, str]]:
    def memory(free: int, total: int) -> str:
        return f"{formatting.size(free)} free of {formatting.size(total)}"

    yield "System", machine.system
    threads = formatting.count(machine.threads, "thread")
    yield "cpu", f"{machine.cpu}, {threads}, {memory(machine.free_bytes, machine.total_bytes)}"
    yield "", f"kernels: {', '.join(machine.instruction_sets) or 'torch only'}"
    for gpu in machine.gpus:
        yield (
            gpu.device,
            f"{gpu.name}, sm_{gpu.capability[0]}{gpu.capability[1]}, {memory(gpu.free_bytes, gpu.total_bytes)}",
        )
    if machine.has_mps:
        yield "mps", "Apple GPU, which shares the CPU's memory"
    if machine.llama_cpp_gpu:
        yield "llama.cpp", f"{machine.llama_cpp_gpu}, for GGUF files. --check does not test it"
    if not (machine.gpus or machine.has_mps or machine.llama_cpp_gpu):
        yield "GPU", "none found"
    for index, (name, version) in enumerate(machine.versions.items()):
        yield "" if index else "Versions", f"{name:<17}{version or 'not installed'}"
    for index, (name, path) in enumerate(machine.folders.items()):
        yield "" if index else "Folders", f"{name:<17}{path}"
    for problem in machine.problems:
        yield "Problem", problem


def _check(asked: str, quietly: bool) -> Iterator[dict[str, Any]]:
    with stderr_to_log() as stderr:
        from chatui.engines.doctor.checks import check_device, devices_to_check

        reporter = Reporter(stderr)
        monitor = Monitor(reporter)
        for device in devices_to_check(asked, monitor):
            try:
                outcomes = list(check_device(device, monitor))
            finally:
                reporter.wipe()
            failures = [outcome for outcome in outcomes if not outcome.passed]
            if not quietly:
                tally = f"{len(outcomes) - len(failures)} of {len(outcomes)} checks passed"
                click.echo(f"{'Check':<10}{device.name} ({device.kernels}, {device.precision}): {tally}")
                for outcome in failures:
                    cause = outcome.fault or f"off by {outcome.error:.1e}, where {outcome.tolerance:.1e} is allowed"
                    click.echo(f"{'':<10}FAILED {outcome.name}: {cause}")
            about = {"device": device.name, "kernels": device.kernels, "precision": device.precision}
            yield {**about, "passed": not failures, "outcomes": [asdict(outcome) for outcome in outcomes]}
