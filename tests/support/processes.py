"""The app as a process of its own, over the model of `scripted_app`."""

import sys
import time
from pathlib import Path

from chatui.app.benchmark.terminal import Terminal

TESTS = Path(__file__).parent.parent


def scripted_app(*arguments, **environment):
    command = [sys.executable, "-P", "-m", "support.scripted_app", *arguments]
    return Terminal(command, {"PYTHONPATH": str(TESTS), **environment})


def busy_app(during, folder):
    return Terminal([sys.executable, "-P", "-m", "support.busy_app", during, str(folder)], {"PYTHONPATH": str(TESTS)})


def wait_until(terminal, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        terminal.wait(0.02)
