"""The log file, which takes tracebacks and whatever libraries print, so that the terminal stays clean."""

import logging
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.core.paths import data_folder

MAX_BYTES = 2_000_000


def log_path() -> Path:
    return data_folder() / "chatui.log"


def open_log() -> TextIO:
    """A log that cannot be written must not stop the program, so its text is then dropped."""
    path = log_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        if path.exists() and path.stat().st_size > MAX_BYTES:
            path.replace(path.with_suffix(".log.1"))
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError:
        descriptor = os.open(os.devnull, os.O_WRONLY)
    return os.fdopen(descriptor, "a", encoding="utf-8", errors="backslashreplace", buffering=1)


def log_exception(error: BaseException) -> None:
    with suppress(OSError), open_log() as log:
        log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {''.join(traceback.format_exception(error))}\n")


def describe_unexpected(error: BaseException) -> str:
    """Log the traceback of an error that chatui has no message for, and return one line for the user."""
    log_exception(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Try a smaller model, a shorter context or a lower quantization."
    return f"Unexpected {type(error).__name__}: {summary(error)}. The details are in {log_path()}."


def explain(error: Exception) -> str:
    """The user's message for any error. Details that it leaves out go to the log."""
    if not isinstance(error, ChatuiError):
        return describe_unexpected(error)
    if error.__cause__:
        log_exception(error)
    return str(error)


@contextmanager
def stderr_to_log() -> Iterator[TextIO]:
    """Send descriptor 2 and `logging` to the log file, and yield the real stderr.

    `sys.__stderr__` is the real one too, because Textual draws on it.
    """
    original = sys.__stderr__
    encoding = original.encoding if original else "utf-8"
    sys.stderr.flush()
    with open_log() as log, os.fdopen(os.dup(2), "w", encoding=encoding, errors="backslashreplace") as real:
        handler = logging.StreamHandler(log)
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
        logging.getLogger().addHandler(handler)
        os.dup2(log.fileno(), 2)
        sys.__stderr__ = real  # type: ignore[misc]
        try:
            yield real
        finally:
            with suppress(OSError):
                sys.stderr.flush()
            sys.__stderr__ = original  # type: ignore[misc]
            os.dup2(real.fileno(), 2)
            logging.getLogger().removeHandler(handler)
