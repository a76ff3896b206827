import asyncio
import sys
import threading

from chatui.app.benchmark.terminal import Terminal
from chatui.app.tui.picker.background_query import QueryQueue
from chatui.engines.core.errors import ChatuiError
from support.processes import wait_until


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def test_the_newest_query_runs_first_and_the_oldest_waiting_one_is_dropped():
    gate, ran, threads = threading.Event(), [], []
    queue = QueryQueue(lambda: threads.append(threading.current_thread()), max_waiting=2)

    def ask(key):
        return queue.ask(key, lambda _: gate.wait() and (ran.append(key) or key.upper()))

    assert [ask(key) for key in "abcdad"] == [None] * 6
    gate.set()
    await until(lambda: len(threads) == 3)
    assert (ran, [ask(key) for key in "acd"]) == (["a", "d", "c"], ["A", "C", "D"])
    assert set(threads) == {threading.current_thread()}


async def test_a_newer_debounced_query_cancels_the_running_one_and_does_not_wait_for_it():
    gate, monitors = threading.Event(), []
    queue = QueryQueue(lambda: None, debounce_s=0.01)
    queue.ask("old", lambda monitor: monitors.append(monitor) or gate.wait())
    await until(lambda: monitors)
    await until(lambda: queue.ask("new", lambda _: "answer") == "answer")
    gate.set()
    assert monitors[0]._cancelled.is_set()


async def test_an_error_is_the_answer_until_it_is_forgotten():
    queue = QueryQueue(lambda: None)
    queue.ask("key", lambda _: 1 / 0)
    queue.wait(60)
    error = queue.ask("key", lambda _: "fine")
    assert isinstance(error, ChatuiError)
    assert "Unexpected ZeroDivisionError" in str(error)
    queue.forget("key")
    queue.ask("key", lambda _: "fine")
    queue.wait(60)
    assert queue.ask("key", lambda _: "other") == "fine"


def test_quitting_does_not_wait_for_a_blocked_query():
    code = """
import threading
from chatui.app.cli import main
from chatui.app.tui.picker.views import home
home.models_on_disk = lambda *_: threading.Event().wait()
main()
"""
    with Terminal([sys.executable, "-P", "-c", code], {}) as terminal:
        terminal.expect("Looking for models")
        terminal.send("\x11")
        wait_until(terminal, lambda: terminal.process.poll() is not None)
        assert terminal.process.returncode == 0
