"""Running a blocking call on a thread, so that its caller can time out or cancel.

The threads are daemons. `ThreadPoolExecutor` joins its own at exit, so one blocked call would keep the process alive.
"""

import math
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
POLL_S = 0.05


def run_in_background(work: Callable[[], T], name: str) -> Future[T]:
    """Start `work` on a thread called `name`. Only `work` can end itself early, such as by checking a `Monitor`."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def wait_for(future: Future[T], check: Callable[[], None], timeout: float = math.inf) -> T:
    """The future's result. Raises its exception, `TimeoutError`, or what `check` raises to cancel the wait."""
    deadline = time.monotonic() + timeout
    while not wait([future], POLL_S).done:
        check()
        if time.monotonic() > deadline:
            raise TimeoutError
    return future.result()


def stream_from(future: Future[None], items: SimpleQueue[Any], timeout: float = math.inf) -> Generator[Any]:
    """The items that the future's work puts in the queue, then its exception if it failed.

    Yields `None` after each short wait, so that the reader can cancel. The `timeout` is for each item.
    """
    future.add_done_callback(items.put)
    deadline = time.monotonic() + timeout
    while True:
        try:
            item = items.get(timeout=POLL_S)
        except Empty:
            if time.monotonic() > deadline:
                raise TimeoutError from None
            yield None
            continue
        if item is future:
            future.result()
            return
        yield item
        deadline = time.monotonic() + timeout
