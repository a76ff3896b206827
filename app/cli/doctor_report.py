"""`chatui doctor --report`: the checks and the benchmarks of one device, in a file that a user can send."""

import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from chatui.app.benchmark.terminal import CHATUI
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Monitor, Progress

TOTAL_LIMIT_S = 580
PART_LIMIT_S = 180
# The largest shape whose 16-bit weights fit twice, since transformers runs beside chatui.
SHAPES_BY_FREE_BYTES = {38e9: "llama-3-8b", 17e9: "llama-3.2-3b", 7e9: "llama-3.2-1b", 0: "smollm2-360m"}
CPU_SHAPE = "smollm2-135m"


@dataclass(frozen=True)
class Part:
    title: str
    command: list[str]


@dataclass(frozen=True)
class Result:
    output: str
    seconds: float
    failure: str | None


def report_parts(device: str, free_bytes: int) -> Iterator[Part]:
    yield _chatui("doctor", "--check", "--device", device)
    if device.startswith("cuda"):
        arguments = "-P", "-m", "chatui.engines.bench.matvec", "8192", device
        yield Part(" ".join(("python", *arguments)), [sys.executable, *arguments])
    if device == "cpu":
        shape, prompt_tokens = CPU_SHAPE, "128"
    else:
        shape = next(shape for needed, shape in SHAPES_BY_FREE_BYTES.items() if free_bytes >= needed)
        prompt_tokens = "2048"
    bench = ["bench", "--device", device, "--random-weights", shape, "--prompt-tokens", prompt_tokens, "--rounds", "3"]
    bench += ["--depth", "0", "--depth", prompt_tokens, "--step-tokens", "2", "--step-tokens", "8"]
    yield _chatui(*bench, "--layout", "dense", "--against", "transformers")
    for layout in ("int4", "lut4", "int8"):
        yield _chatui(*bench, "--layout", layout)


def write_report(path: Path, parts: list[Part], monitor: Monitor) -> list[Part]:
    """Returns the parts that failed. The file grows part by part, so an interrupted run leaves what it had."""
    deadline, failed = time.monotonic() + TOTAL_LIMIT_S, []
    sections = [f"# chatui report, {time.strftime('%Y-%m-%d')}\n"]
    _save(path, sections)
    for done, part in enumerate(parts):
        monitor.report(Progress("Checking and timing", done, len(parts)))
        result = _run(part, min(PART_LIMIT_S, deadline - time.monotonic()))
        if result.failure:
            failed.append(part)
        verdict = f"FAILED: {result.failure}" if result.failure else "Passed"
        output = "".join(f"    {line}\n" for line in result.output.splitlines())
        sections.append(f"## {part.title}\n\n{verdict} ({result.seconds:.0f} s).\n\n{output}")
        _save(path, sections)
    return failed


def _chatui(*arguments: str) -> Part:
    return Part(" ".join(("chatui", *arguments)), [*CHATUI, *arguments])


def _run(part: Part, limit_s: float) -> Result:
    """In a process of its own: after a fault in a kernel, CUDA refuses every later call of that process."""
    if limit_s <= 0:
        return Result("", 0, "the report's time ran out before this part")
    began = time.monotonic()
    try:
        finished = subprocess.run(
            part.command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=limit_s
        )
    except subprocess.TimeoutExpired as expired:
        output = (expired.output or b"").decode(errors="replace")
        return Result(output, time.monotonic() - began, "stopped at its time limit")
    failure = f"exit status {finished.returncode}" if finished.returncode else None
    return Result(finished.stdout.decode(errors="replace"), time.monotonic() - began, failure)


def _save(path: Path, sections: list[str]) -> None:
    text = "\n".join(sections).replace(f"{Path.home()}/", "~/")  # The home folder's name is often the user's.
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ChatuiError(f"Cannot write {path}: {error.strerror}. Give --report another path.") from error
