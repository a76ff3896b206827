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
    # Textual waits up to two frame periods after each frame. At its default of 60 fps, a key typed during a reply
    # may wait 33 ms. A streaming reply has its own redraw rate (`Pacer`), which this does not change.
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
