import subprocess
import sys
import threading
from queue import SimpleQueue

import pytest

from chatui.engines.core.background import run_in_background, stream_from, wait_for
from chatui.engines.core.errors import Cancelled
from chatui.engines.core.progress import Monitor


@pytest.fixture
def blocked():
    release = threading.Event()
    yield run_in_background(release.wait, "blocked")
    release.set()


def test_the_result_or_the_exception_reaches_the_caller():
    assert wait_for(run_in_background(lambda: threading.current_thread().name, "other"), Monitor().check) == "other"
    with pytest.raises(ZeroDivisionError):
        wait_for(run_in_background(lambda: 1 / 0, "other"), Monitor().check)


def test_a_wait_times_out_or_is_cancelled(blocked):
    monitor = Monitor()
    with pytest.raises(TimeoutError):
        wait_for(blocked, monitor.check, 0.1)
    monitor.cancel()
    with pytest.raises(Cancelled):
        wait_for(blocked, monitor.check)


def test_a_stream_gives_all_items_before_the_exception():
    items, seen = SimpleQueue(), []

    def work():
        items.put(1)
        items.put(2)
        raise OSError("broken")

    with pytest.raises(OSError, match="broken"):
        seen.extend(stream_from(run_in_background(work, "other"), items))
    assert [item for item in seen if item is not None] == [1, 2]


def test_a_silent_stream_lets_its_reader_cancel_and_then_times_out(blocked):
    stream = stream_from(blocked, SimpleQueue(), 1)
    assert next(stream) is None
    with pytest.raises(TimeoutError):
        list(stream)


BLOCKED_CALL = """
from chatui.engines.core.background import run_in_background
run_in_background(threading.Event().wait, "blocked")
"""
BLOCKED_LOOKUP = """
import socket
from chatui.engines.backends.remote.endpoints import Endpoint
from chatui.engines.backends.remote.http import get_json
from chatui.engines.core.errors import Cancelled

asked = threading.Event()
socket.getaddrinfo = lambda *_, **__: (asked.set(), threading.Event().wait())

def check():
    if asked.is_set():
        raise Cancelled

try:
    get_json(Endpoint("http://localhost/v1"), "/models", 60, check)
except Cancelled:
    pass
"""


@pytest.mark.parametrize("script", [BLOCKED_CALL, BLOCKED_LOOKUP], ids=["call", "name lookup"])
def test_a_blocked_call_does_not_keep_the_process_from_exiting(script):
    subprocess.run([sys.executable, "-P", "-c", f"import threading\n{script}"], check=True, timeout=60)
