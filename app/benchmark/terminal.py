"""A program in a pseudo-terminal, with a clock on what it writes."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self

from chatui.engines.core.errors import ChatuiError

CHATUI = (sys.executable, "-P", "-c", "from chatui.app.cli import main; main()")
_PATIENCE_S = 300.0


class Terminal:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], size: tuple[int, int] = (100, 30)
    ) -> None:
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", size[1], size[0], 0, 0))
        inherited = {key: value for key, value in os.environ.items() if key not in ("COLUMNS", "LINES", "NO_COLOR")}
        variables = {**inherited, "TERM": "xterm-256color", "COLORTERM": "truecolor", **environment}
        self.output = bytearray()
        """What the program has written since the last key."""
        self._since = time.perf_counter()
        self.process = subprocess.Popen(
            command, stdin=slave, stdout=slave, stderr=slave, env=variables, start_new_session=True
        )
        os.close(slave)

    def send(self, keys: str) -> None:
        self.wait(0)
        self.output.clear()
        self._since = time.perf_counter()
        os.write(self._master, keys.encode())

    def expect(self, text: str) -> float:
        """Wait until `text` is drawn, and answer with the seconds since the last key, or else since the start."""
        deadline = time.perf_counter() + _PATIENCE_S
        while text.encode() not in self.output:
            if not self._read(1.0) and (self.process.poll() is not None or time.perf_counter() > deadline):
                last = bytes(self.output[-300:]).decode(errors="replace")
                raise ChatuiError(f"The app never showed {text!r}. Its last output was {last!r}.")
        return time.perf_counter() - self._since

    def wait(self, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        while self._read(max(deadline - time.perf_counter(), 0)) or time.perf_counter() < deadline:
            pass

    def _read(self, timeout: float) -> bool:
        if self._master < 0:  # Hung up.
            time.sleep(timeout)
            return False
        with suppress(OSError):  # On Linux, reading fails once the other side has closed.
            if select.select([self._master], [], [], timeout)[0]:
                self.output += (data := os.read(self._master, 1 << 16))
                return bool(data)
        return False

    def hang_up(self) -> None:
        with suppress(OSError):
            os.close(self._master)
        self._master = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.perf_counter() + 30
        self.process.terminate()
        while self._master >= 0 and self.process.poll() is None and time.perf_counter() < deadline:
            self.wait(0.02)
        self.process.kill()
        self.process.wait()
        self.hang_up()
