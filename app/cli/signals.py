"""Ending a command's work cleanly on Ctrl+C, SIGTERM and SIGHUP."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def cancel_on_signals(cancel: Callable[[], None]) -> Iterator[list[int]]:
    """The first signal calls `cancel`. A second one ends the program. Yields those that came."""
    received: list[int] = []
    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous = {number: handler for number in endings if (handler := signal.getsignal(number)) != signal.SIG_IGN}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def handle(number: int, _frame: object) -> None:
        cancel()
        received.append(number)
        restore()

    for number in previous:
        signal.signal(number, handle)
    try:
        yield received
    finally:
        restore()
