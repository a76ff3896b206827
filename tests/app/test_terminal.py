"""The app as a process in a pseudo-terminal."""

import re
import signal
import subprocess
import sys

import psutil
import pytest

from chatui.app.benchmark.terminal import CHATUI, Terminal
from support.app_driver import stored_chats
from support.processes import scripted_app, wait_until

LEAVE_SCREEN, ENTER_SCREEN = "\x1b[?1049l", "\x1b[?1049h"


def test_the_first_frame_needs_no_heavy_library():
    with Terminal(CHATUI, {}) as terminal:
        terminal.expect("Choose a model")
        terminal.send("\x11")
        terminal.expect(LEAVE_SCREEN)
        assert terminal.process.wait() == 0
    probe = "import sys, chatui.app.cli, chatui.app.tui.launch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", probe], text=True).split()
    assert not {"torch", "transformers", "numpy", "tokenizers", "huggingface_hub", "jinja2"} & set(loaded)


def test_the_store_needs_no_textual():
    probe = "import sys, chatui.app.store, chatui.app.transcripts.files; assert 'textual' not in sys.modules"
    subprocess.run([sys.executable, "-P", "-c", probe], check=True)


def test_case_24_a_kill_during_a_reply_loses_no_message_and_the_last_model_comes_back(chatui_home):
    with scripted_app("talker") as terminal:
        terminal.expect("talker is ready")
        assert b"warning" not in terminal.output
        terminal.send("first\r")
        terminal.expect("w3")
        terminal.send("\x03second\r")
        wait_until(terminal, lambda: [len(one.content) > 50 for one in stored_chats()[0].branch()[3:]] == [True])
        terminal.process.kill()
        terminal.expect(LEAVE_SCREEN)
    branch = stored_chats()[0].branch()
    assert [message.content[:8] for message in branch] == ["first", "w0 w1 w2", "second", "w0 w1 w2"]
    assert "a library's warning" in (chatui_home / "data" / "chatui.log").read_text()
    with scripted_app() as terminal:
        terminal.expect("talker is ready")
        terminal.send("\x0f\r")
        terminal.expect("interrupted")


@pytest.mark.parametrize("how", [signal.SIGHUP, signal.SIGTERM, *[None] * (sys.platform == "linux")])
def test_a_closed_terminal_keeps_the_whole_reply_and_the_draft(how):
    with scripted_app("talker") as terminal:
        terminal.expect("is ready")
        terminal.send("go\r")
        terminal.expect("w12")
        terminal.send("ünsent")
        terminal.expect("ünsent")
        if how != signal.SIGTERM:
            terminal.hang_up()
        if how:
            terminal.process.send_signal(how)
        wait_until(terminal, lambda: terminal.process.poll() is not None)
    (chat,) = stored_chats()
    assert "w12" in chat.branch()[1].content
    assert chat.branch()[1].generation.ending == "cancelled"
    with scripted_app() as terminal:
        terminal.expect("is ready")
        terminal.send("\x0f\r")
        terminal.expect("ünsent")


def test_a_native_crash_restores_the_terminal_and_the_next_launch_opens_the_picker(chatui_home):
    with scripted_app("crasher") as terminal:
        terminal.expect("is ready")
        terminal.send("go\r")
        terminal.expect(LEAVE_SCREEN)
        terminal.expect("ended unexpectedly")
        assert terminal.process.wait() == -signal.SIGSEGV
    assert stored_chats()[0].branch()[0].content == "go"
    with scripted_app() as terminal:
        terminal.expect("Choose a model")
        terminal.expect("crashed last time")
    assert "Segmentation fault" in (chatui_home / "data" / "chatui.log").read_text()


def test_ctrl_z_suspends_and_resumes():
    with scripted_app("talker") as terminal:
        terminal.expect("is ready")
        terminal.send("\x1a")
        terminal.expect(LEAVE_SCREEN)
        wait_until(terminal, lambda: psutil.Process(terminal.process.pid).status() == psutil.STATUS_STOPPED)
        terminal.send("")
        terminal.process.send_signal(signal.SIGCONT)
        terminal.expect(ENTER_SCREEN)
        terminal.expect("is ready")
        terminal.send("go\r")
        terminal.expect("w3")


def test_one_key_frees_the_mouse_and_takes_it_back():
    with scripted_app("talker") as terminal:
        terminal.expect("is ready")
        terminal.send("\x1b[20~")
        terminal.expect("\x1b[?1000l")
        terminal.send("\x1b[20~")
        terminal.expect("\x1b[?1000h")


def test_no_color_draws_no_colour():
    with scripted_app("talker", NO_COLOR="1") as terminal:
        terminal.expect("is ready")
        drawn = bytes(terminal.output)
        for keys, text in (("go\r", "w3"), ("\x03\x14", "Token 1"), ("\x13", "Temperature"), ("\x10", "new chat")):
            terminal.send(keys)
            terminal.expect(text)
            drawn += terminal.output
    codes = {int(code) for codes in re.findall(rb"\x1b\[([\d;]+)m", drawn) for code in codes.split(b";")}
    assert 7 in codes
    assert {code for code in codes if code >= 30} <= {39, 49}
