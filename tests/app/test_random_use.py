"""Random keys, clicks, resizes and kills during sweeps, tool calls and serving.

`ACTIONS=5000 KILLS=100` in the environment makes for a long run.
"""

import contextlib
import http.client
import json
import os
import random
import re
import threading

import pytest

from chatui.app.logs import log_path
from support.app_driver import chat_app, stored_chats
from support.busy_app import SlowEngine, call, mcp_file
from support.processes import busy_app
from support.scripted import scripted_model

ACTIONS, KILLS = int(os.environ.get("ACTIONS", 400)), int(os.environ.get("KILLS", 6))
# None of these quits, suspends, opens an editor or reaches a model hub.
KEYS = [
    *[
        "up",
        "down",
        "left",
        "right",
        "tab",
        "enter",
        "escape",
        "space",
        "backspace",
        "delete",
        "home",
        "end",
        "pageup",
        "pagedown",
        "f1",
        "f2",
        "f3",
        "f7",
        "f8",
    ],
    *(f"ctrl+{letter}" for letter in "fjknorstuxy"),
    *"abcdefgjknprstuwy12?",
    *["escape", "enter", "tab"] * 3,
]
LINES = [
    *("/sweep 2", "/sweep temperature 0.2 1.5", "/summarize", "/pin", "/clear", "/system Be brief", "/set threads 1"),
    *("/set threads 2", "/set ", "/save-code", "/chats message", "/allow", "/deny", "/serve", "/unload", "/think"),
]
REPLIES = [
    "<think>Let me see.</think># A title\n\n" + "Some **words** here. " * 12,
    call("repeat", text="hi"),
    "```python\nprint('" + "x" * 130 + "')\n```\n\n|a|b|\n|-|-|\n|" + "wide " * 20 + "|猫|",
    "Short",
]
UNSAFE_CLICKS = re.compile(r"model|retry-with|palette")


def ask_the_server(port):
    body = {"model": "default", "messages": [{"role": "user", "content": "from a client"}], "max_tokens": 200}
    with (
        contextlib.suppress(OSError, http.client.HTTPException),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection,
    ):
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        connection.getresponse().read()


def in_the_background(port):
    threading.Thread(target=ask_the_server, args=(port,), daemon=True).start()


async def random_click(app, chance):
    width, height = app.app.size
    start, end = ((chance.randrange(width), chance.randrange(height)) for _ in range(2))
    widget, region = app.app.screen.get_widget_at(*start)
    action = widget.action_at(start[0] - region.x, start[1] - region.y) if hasattr(widget, "action_at") else ""
    if UNSAFE_CLICKS.match(action):
        return
    if chance.random() < 0.3:
        await app.pilot.mouse_down(offset=start)
        await app.pilot.hover(offset=end)
        await app.pilot.mouse_up(offset=end)
    else:
        await app.pilot.click(offset=start)
    await app.post()


@pytest.mark.timeout(1800)
async def test_random_use_gives_no_traceback_and_loses_no_sent_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("chatui.app.tui.terminal.clipboard.copy_with_program", lambda text: True)
    monkeypatch.setattr("chatui.app.session.session.Session.delete_chat", lambda *_: None)
    chance, sent, seen = random.Random(int(os.environ.get("SEED", 1))), set(), set()
    flags = {"mcp": mcp_file(tmp_path), "titles": True}

    def load(name, options, monitor):
        return scripted_model(name=name, engine=SlowEngine(*REPLIES * 2000, parallel=4, context=100_000))

    async with chat_app(flags=flags, loader=load) as app:
        await app.say("/serve 0")
        port = int(app.session.sharing.listener.url.rpartition(":")[2].partition("/")[0])
        for number in range(ACTIONS):
            kind = chance.random()
            if kind < 0.6:
                await app.press(chance.choice(KEYS))
            elif kind < 0.75:
                await random_click(app, chance)
            elif kind < 0.8:
                await app.resize(chance.randint(20, 200), chance.randint(8, 60))
            elif kind < 0.82:
                in_the_background(port)
            elif kind < 0.84:
                await app.paste("pasted\n" * chance.randint(1, 40))
            else:
                if app.app.screen is not app.screen:
                    await app.press("escape")
                if app.app.screen is app.screen:
                    await app.paste("")
                    await app.press("ctrl+u")
                    await app.paste(chance.choice([*LINES, *[f"message {number}"] * len(LINES)]))
                    await app.press("enter")
            session = app.session
            if not session.chat.is_temporary:
                sent |= {(one.id, one.content) for one in session.chat.messages.values() if one.role == "user"}
            seen |= {"sweep"} if session.sweep else set()
            seen |= {"call"} if session.conversation.replies.round else set()
            seen |= {"request"} if session.sharing and session.sharing.exchanges else set()
            assert app.app.is_running and app.app.failure is None
    assert seen == {"sweep", "call", "request"}
    assert sent and sent <= {(one.id, one.content) for chat in stored_chats() for one in chat.messages.values()}
    assert not log_path().exists() or "Traceback" not in log_path().read_text()


@pytest.mark.timeout(1800)
def test_a_kill_during_a_sweep_a_call_or_a_request_loses_no_sent_message(tmp_path):
    chance, sent = random.Random(1), []
    for number in range(KILLS):
        during = ("sweep", "call", "request")[number % 3]
        with busy_app(during, tmp_path) as terminal:
            terminal.expect("is ready")
            if during == "request":
                terminal.send("/serve 0\r")
                terminal.expect("/v1")
                in_the_background(int(re.search(rb"127\.0\.0\.1:(\d+)", terminal.output)[1]))
                terminal.send("\x03")
            sent.append(f"message {number}")
            terminal.send(f"/sweep 3: {sent[-1]}\r" if during == "sweep" else f"{sent[-1]}\r")
            terminal.expect("Running" if during == "call" else "w1")
            terminal.wait(chance.uniform(0, 0.6))
            terminal.process.kill()
        assert [one.content for chat in reversed(stored_chats()) for one in chat.branch() if one.role == "user"] == sent
    # The MCP server writes its own complaints there too. Ours begin with the date.
    assert not re.search(r"^[\d :-]+ Traceback", log_path().read_text(), re.MULTILINE)
