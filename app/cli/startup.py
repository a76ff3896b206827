"""Settings of the process that shorten the wait for a frame and for the first token."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


def tune_process() -> None:
    # Garbage collection holds the GIL and stalls the engine, so it is made rare.
    gc.set_threshold(20_000)
    # Idle OpenBLAS threads spin for a tenth of a second after numpy is imported. This makes it 2^20 cycles.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # After a frame, Textual holds the next for up to two of these periods. At its 60, a key typed during a reply may
    # wait 33 ms. Replies are paced apart from this, so it adds no frames to them.
    os.environ.setdefault("TEXTUAL_FPS", "240")


@contextmanager
def without_gc() -> Iterator[None]:
    """For imports, which make many objects and no garbage. Later collections skip those objects too."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
