"""Any build or fork of llama.cpp as a peer, through its `llama-bench` program, which times itself."""

import json
import subprocess
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.errors import ChatuiError

# Each is tried off and on, where the program has it: flash attention, and ik_llama.cpp's repacking at load.
_SWITCHES = ("-fa", "-rtr")
_HELP_TIMEOUT_S = 30


class LlamaBench:
    """One setting of the program. Each turn starts it, and takes its second run, since the first may page memory in."""

    def __init__(self, name: str, command: list[str], has_depth_flag: bool) -> None:
        self.name, self._command, self._has_depth_flag = name, command, has_depth_flag

    def warm_up(self) -> None:
        """Each turn does."""

    def time_prefill(self, ids: Sequence[int]) -> float:
        return len(ids) / self._tokens_per_s("-p", len(ids), "-n", 0)

    def time_decode(self, prefix: Sequence[int], steps: int) -> float:
        if len(prefix) <= 1:
            return steps / self._tokens_per_s("-p", 0, "-n", steps)
        if self._has_depth_flag:
            return steps / self._tokens_per_s("-p", 0, "-n", steps, "-d", len(prefix))
        return steps / self._tokens_per_s("-p", 0, "-n", 0, "-gp", f"{len(prefix)},{steps}")

    def _tokens_per_s(self, *test: object) -> float:
        command = [*self._command, *map(str, test), "-r", "2", "-o", "json"]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
        )
        try:
            return float(json.loads(done.stdout)[0]["samples_ts"][-1])
        except (ValueError, LookupError, TypeError):
            said = done.stderr.strip().splitlines()[-1:] or [f"it ended with status {done.returncode}"]
            raise ChatuiError(
                f"{command[0]} gave no result ({said[0]:.300}). "
                "Check that it runs this GGUF file, or name another with --gguf."
            ) from None


def read_help(program: Path) -> list[str]:
    """The words of its help. Raises `ChatuiError` if it is no `llama-bench`."""
    advice = "--against takes llama.cpp, transformers, or the path of a llama-bench program."
    try:
        done = subprocess.run(
            [program.absolute(), "--help"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_HELP_TIMEOUT_S,
            check=False,
        )
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise ChatuiError(f"Cannot run {program}: {getattr(error, 'strerror', None) or error}. {advice}") from error
    words = f"{done.stdout} {done.stderr}".replace(",", " ").split()
    if "--n-prompt" not in words:
        raise ChatuiError(f"{program} is not llama-bench. {advice}")
    return words


def llama_bench_contenders(program: Path, label: str, file: Path, ours: EngineInfo) -> list[LlamaBench]:
    """One for each of its settings. `label` is one word."""
    words, layers = read_help(program), "0" if ours.device == "cpu" else "999"
    command = [str(program.absolute()), "-m", str(file.absolute()), "-t", str(ours.threads), "-ngl", layers]
    settings = product(*([(switch, "0"), (switch, "1")] for switch in _SWITCHES if switch in words))
    flag_lists = [[word for pair in setting for word in pair] for setting in settings]
    return [LlamaBench(" ".join([label, *flags]), command + flags, "--n-depth" in words) for flags in flag_lists]
