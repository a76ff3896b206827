"""Crash handling for deaths that Python cannot catch: a segfault, the out-of-memory killer or a closed terminal."""

import faulthandler
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from chatui.app.logs import log_exception
from chatui.engines.core.paths import data_folder

# Waits for a line. If the pipe closes without one, the app has died: leave its screen and switch its modes off.
_WATCHDOG = r"""
read -r _ && exit
printf '\033[?1000l\033[?1003l\033[?1015l\033[?1006l\033[?1004l\033[?2004l\033[?2048l\033[<u\033[?7h'
printf '\033[?1049l\033[?25h\r\nchatui ended unexpectedly. What it had saved is safe.\r\n'
case $(stty -a <&1) in *-isig*) stty sane <&1 ;; esac
"""


@contextmanager
def terminal_watchdog() -> Iterator[None]:
    command = ["/bin/sh", "-c", _WATCHDOG]
    watchdog = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=sys.__stdout__, stderr=subprocess.DEVNULL, start_new_session=True
    )
    try:
        yield
    finally:
        watchdog.communicate(b"\n")


def signal_hang_up() -> None:
    """Raise SIGHUP when the terminal closes. Under `setsid` or `sudo` none may come, and Textual would spin."""

    def watch() -> None:
        poller = select.poll()
        poller.register(0, select.POLLHUP)
        # On macOS, ordinary input also ends a poll, or uses it up. So there it is repeated.
        while not (events := poller.poll(1000 if sys.platform == "darwin" else None)) or not events[0][1]:
            time.sleep(1)
        if events[0][1] & select.POLLHUP:
            os.kill(os.getpid(), signal.SIGHUP)

    threading.Thread(target=watch, name="chatui-hang-up", daemon=True).start()


class CrashRecord:
    """A file for this process, which is empty unless it is loading a model or has crashed in native code."""

    def __init__(self) -> None:
        folder, host = data_folder() / "running", socket.gethostname()
        self._path = folder / f"{host}.{os.getpid()}"
        self._descriptor: int | None = None
        self.last_launch_crashed = False
        with suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            for path in folder.iterdir():
                pid = path.suffix[1:]
                if path == self._path or (path.stem == host and pid.isdecimal() and not psutil.pid_exists(int(pid))):
                    self._collect(path)
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            faulthandler.enable(self._descriptor)

    def _collect(self, path: Path) -> None:
        if report := path.read_text(errors="replace"):
            self.last_launch_crashed = True
            log_exception(RuntimeError(f"An earlier launch ended unexpectedly.\n{report}"))
        path.unlink(missing_ok=True)

    @contextmanager
    def loading(self, name: str) -> Iterator[None]:
        """Marks a running load. If the out-of-memory killer ends it, the next launch must not load that model again."""
        self._write(f"It was loading {name}.\n")
        try:
            yield
        finally:
            self._write("")

    def _write(self, text: str) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.ftruncate(self._descriptor, 0)
                os.write(self._descriptor, text.encode(errors="replace"))

    def close(self) -> None:
        if self._descriptor is not None:
            faulthandler.disable()
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)
            with suppress(OSError):
                self._path.unlink()
