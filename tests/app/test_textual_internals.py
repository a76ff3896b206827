"""Each private part of Textual that the app relies on. A failure here after an upgrade names the part that changed."""

import ast
import inspect
import sys
from pathlib import Path

import pytest
from textual import events
from textual._xterm_parser import XTermParser
from textual.app import App
from textual.drivers.linux_driver import LinuxDriver

import chatui.app.tui
from chatui.app.benchmark.terminal import Terminal
from chatui.app.tui.terminal.input import TerminalDriver
from chatui.app.tui.terminal.mouse import Mouse
from support.app_driver import chat_app
from support.processes import wait_until

PRIVATE_NAMES = {"_xterm_parser", "_driver", "_enable_mouse_support", "_disable_mouse_support", "_handle_exception"}


def run_app(setup):
    code = f"from chatui.app.cli import main\n{setup}\nmain()"
    return Terminal([sys.executable, "-P", "-c", code], {})


def exit_status(terminal):
    wait_until(terminal, lambda: terminal.process.poll() is not None)
    terminal.wait(0.1)
    return terminal.process.returncode


def test_the_app_reaches_for_no_other_private_name():
    found = set()
    for path in Path(chatui.app.tui.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "os"):
                found.add(node.attr)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("textual"):
                found.update(node.module.split("."), (alias.name for alias in node.names))
    private = {name for name in found if name.startswith("_") and not name.startswith("__")}
    assert private - {"_replace"} == PRIVATE_NAMES  # `_replace` is a named tuple's.


@pytest.mark.parametrize(
    ("base", "name", "parameters"),
    [
        (App, "_handle_exception", ["self", "error"]),
        (App, "_print_error_renderables", ["self"]),
        (LinuxDriver, "run_input_thread", ["self"]),
    ],
)
def test_the_overridden_methods_exist(base, name, parameters):
    assert list(inspect.signature(getattr(base, name)).parameters) == parameters


@pytest.mark.parametrize(("chosen", "rate"), [(None, 240), ("30", 30)])
def test_the_app_draws_at_its_own_frame_rate_unless_the_user_chose_one(monkeypatch, chosen, rate):
    monkeypatch.delenv("TEXTUAL_FPS", raising=False)
    if chosen:
        monkeypatch.setenv("TEXTUAL_FPS", chosen)
    report = "print('rate', round(1 / sys.modules['textual.screen'].UPDATE_PERIOD), 'fps')"
    with run_app(f"import atexit, sys; atexit.register(lambda: {report})") as terminal:
        terminal.expect("Choose a model")
        terminal.process.terminate()
        terminal.expect(" fps")
        assert f"rate {rate} fps".encode() in terminal.output


def test_the_parser_turns_characters_into_keys():
    parser = XTermParser()
    keys = [event.key for character in "\x1b[Aé" for event in parser.feed(character)]
    assert (keys, list(parser.tick())) == (["up", "é"], [])


async def test_the_driver_switches_mouse_reporting(monkeypatch):
    async with chat_app() as app:
        written = []
        assert app.app._driver is not None
        with monkeypatch.context() as patch:
            patch.setattr("signal.signal", lambda *_: None)  # The driver would install its own handlers.
            driver = TerminalDriver(app.app)
            driver.write, driver.flush = written.append, lambda: None
            patch.setattr(app.app, "_driver", driver)
            mouse = Mouse(app.app)
            mouse.toggle()
            assert "\x1b[?1000l" in written
            mouse.toggle()
            assert "\x1b[?1000h" in written


def test_a_crash_in_a_widget_goes_to_the_log_and_not_to_the_terminal(chatui_home):
    with run_app("from chatui.app.tui import bars\nbars.title = lambda *_: 1 / 0") as terminal:
        assert exit_status(terminal) == 1
        assert b"Unexpected ZeroDivisionError" in terminal.output
        assert b"Traceback" not in terminal.output
    assert "ZeroDivisionError" in (chatui_home / "data" / "chatui.log").read_text()


def test_our_reader_is_the_one_that_runs_and_its_failure_is_reported():
    with run_app("from chatui.app.tui.terminal import input\ninput.InputReader.feed = lambda *_: 1 / 0") as terminal:
        terminal.expect("Choose a model")
        terminal.send("x")
        assert exit_status(terminal) == 1
        assert b"can no longer be read" in terminal.output


async def test_keys_typed_ahead_reach_the_dialog_that_is_opening():
    async with chat_app() as app:
        await app.post(*(events.Key(key, key if len(key) == 1 else None) for key in ["ctrl+p", *"theme", "enter"]))
        assert ("Theme" in app.text, app.draft) == (True, "")
