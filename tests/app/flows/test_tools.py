"""Tool calls in the app and in `chatui run`, against real MCP servers."""

import io
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from chatui.app.cli import main
from chatui.app.config import read_config
from chatui.app.importing.importer import import_chats
from chatui.app.store import Store
from chatui.app.tools import round as tool_round
from chatui.app.tools import toolbox
from chatui.app.transcripts import files
from chatui.engines import ChatuiError, loader
from support.app_driver import chat_app, prompt_of, stored_chats
from support.scripted import scripted_model

SERVER = str(Path(__file__).parents[2] / "support" / "tool_server.py")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Servers:
    def __init__(self, folder):
        self.log, self.file = folder / "calls", str(folder / "mcp.json")
        self.log.touch()
        self.name(test=self.stdio())

    def stdio(self, **env):
        return {"command": sys.executable, "args": ["-P", SERVER], "env": {"CALLS": str(self.log), **env}}

    def name(self, **servers):
        Path(self.file).write_text(json.dumps({"mcpServers": servers}))

    @property
    def calls(self):
        return self.log.read_text().splitlines()


@pytest.fixture
def servers(tmp_path):
    return Servers(tmp_path)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ready(servers):
    box = toolbox.Toolbox(servers.file)
    wait_until(lambda: box.is_ready)
    return closing(box)


async def test_calls_wait_for_yes_no_or_always_and_are_saved_searched_and_exported(servers, tmp_path):
    first = "Let me see.\n" + "\n".join(call("repeat", text=text) for text in ("plum", "pear", "fig", "lime"))
    async with chat_app(first, "Done.", flags={"mcp": servers.file}, size=(100, 40), context=8192) as app:
        await app.send("hi")
        for text, answer in (("plum", "y"), ("pear", "no"), ("fig", "a")):
            await app.see(f'Run repeat on the server test? {{"text": "{text}"}} y yes')
            await app.type(answer)
            assert text not in servers.calls
            await app.press("enter")
        await app.idle()
        assert servers.calls == ["plum", "fig", "lime"] and app.contents == ["hi", "Let me see.", "Done."]
        assert "<tool_response>\nError: the user did not allow this call.\n" in prompt_of(app.engine)
        assert '▸ repeat {"text": "pear"} · refused' in app.text and "did not allow" not in app.text
        await app.click("▸ repeat")
        assert "the user did not allow" in app.text
        await app.press("escape")
        await app.send("/tools")
        assert "repeat · test · runs without asking" in app.text
    (chat,) = stored_chats()
    assert [(one.outcome, one.result) for one in chat.branch()[1].calls][::2] == [("done", "plum"), ("done", "fig")]
    with Store.open() as store:
        assert [hit.match for hit in store.search("lime").hits] == ["lime"]
        assert all("lime" in files.transcript(store, chat, kind) for kind in files.FORMATS)
        (tmp_path / "chat.json").write_text(files.transcript(store, chat, "json"))
        store.delete(chat.id)
        assert store.load(*import_chats(store, tmp_path / "chat.json").ids).branch()[1].calls == chat.branch()[1].calls


async def test_esc_stops_a_call_and_a_saved_one_never_runs(servers, tmp_path):
    flags = {"mcp": servers.file, "allow_tool": ("hang", "repeat")}
    async with chat_app(call("hang") + call("repeat", text="never"), "Well.", flags=flags) as app:
        await app.send("hi")
        await app.until(lambda: servers.calls)
        await app.see("Running hang")
        assert stored_chats()[0].branch()[1].calls[0].outcome == "stopped"
        await app.press("escape")
        await app.idle()
        assert [one.outcome for one in app.last.calls] == ["stopped", "not run"]
        chat = app.session.chat
        (tmp_path / "chat.json").write_text(files.transcript(app.session.store, chat, "json"))
        await app.say("/new")
        app.session.open_chat(chat.id)
        await app.say(f"/import {tmp_path / 'chat.json'}")
        await app.say("go on")
        assert "Error: the call was not run." in prompt_of(app.engine) and servers.calls == ["hanging"]


async def test_failures_go_back_to_the_model_and_results_time_and_rounds_have_limits(servers, monkeypatch):
    monkeypatch.setattr(tool_round, "MAX_RESULT_CHARACTERS", 100)
    monkeypatch.setattr(tool_round, "MAX_ROUNDS", 5)
    monkeypatch.setattr(toolbox, "CALL_TIMEOUT_S", 3)
    scripts = call("repeat", text="ab", times=500), call("fail"), call("hang"), call("die"), call("fail")
    flags = {"mcp": servers.file, "allow_tool": ("repeat", "fail", "hang", "die")}
    async with chat_app(*scripts, flags=flags, context=8192) as app:
        await app.say("hi")
        calls = [message.calls[0] for message in app.session.chat.branch()[1:]]
        assert [one.outcome for one in calls] == ["done", *["failed"] * 4, "not run"]
        assert calls[0].result == "ab" * 50 + "\n[Cut here: the result has 1,000 characters.]"
        assert "no answer in 3 seconds" in calls[2].result and "times in a row" in app.words
        app.session.conversation.delete(app.session.chat.branch()[0])
        assert app.contents == []


def test_run_needs_allow_tool(servers, monkeypatch, capfd):
    def run(*flags):
        scripts = call("get_current_time", timezone="Asia/Tokyo"), "It is late."
        monkeypatch.setattr(loader, "load", lambda *_: scripted_model(*scripts))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
        with pytest.raises(SystemExit) as exited:
            main(["run", "m", "-p", "Time?", "--mcp", servers.file, *flags])
        return exited.value.code, *capfd.readouterr()

    servers.name(time={"command": sys.executable, "args": ["-P", "-m", "mcp_server_time"]})
    status, out, err = run()
    assert (status, out) == (0, "It is late.\n") and "add --allow-tool get_current_time" in err
    (made,) = json.loads(run("--allow-tool", "get_current_time", "--json", "--save")[1])["tool_calls"]
    assert (made["name"], made["arguments"]) == ("get_current_time", {"timezone": "Asia/Tokyo"})
    assert "+09:00" in made["result"] and stored_chats()[0].branch()[1].calls[0].result == made["result"]
    servers.name(gone={"command": "no-such-program"})
    status, out, err = run()
    assert (status, out) == (1, "") and "gone failed: there is no program no-such-program" in err


def test_http_works_beside_stdio_and_a_failing_server_costs_only_its_own_tools(servers):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    http = subprocess.Popen([sys.executable, "-P", SERVER, str(port)], env=os.environ | {"CALLS": str(servers.log)})
    try:
        wait_until(listens)
        broken = {"command": sys.executable, "args": ["-c", ""]}
        servers.name(near=servers.stdio(), broken=broken, far={"url": f"http://127.0.0.1:{port}/mcp"})
        with ready(servers) as box:
            assert [box.server_of(name) for name in ("repeat", "far_repeat")] == ["near", "far"]
            assert box.call("far_repeat", {"text": "é", "times": 2}).result(60) == ("éé", False)
            assert len(box.problems) == 1 and "broken failed" in box.problems[0]
    finally:
        http.kill()
        http.wait()


@pytest.mark.parametrize("ending", ["box.close()", "os.kill(os.getpid(), 9)"])
def test_no_child_outlives_chatui(servers, ending):
    def is_gone(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        return True

    servers.name(stubborn=servers.stdio(STUBBORN="1"))
    start = "import os, sys, time; from chatui.app.tools.toolbox import Toolbox; box = Toolbox(sys.argv[1])"
    subprocess.run(
        [sys.executable, "-P", "-c", f"{start}\nwhile not box.is_ready: time.sleep(0.02)\n{ending}", servers.file]
    )
    server, its_child = servers.calls[0].split()
    wait_until(lambda: is_gone(server) and is_gone(its_child))


def test_the_config_files_list_lies_beside_it_and_a_bad_list_is_explained(servers, chatui_home):
    chatui_home.mkdir(exist_ok=True)
    (chatui_home / "config.toml").write_text('mcp = "mcp.json"')
    assert read_config().values["mcp"] == str(chatui_home / "mcp.json")
    for text, cause in (
        ("{}", "mcpServers"),
        ("[", "not a list of MCP"),
        ('{"mcpServers": {"a": {}}}', "a command or a url"),
    ):
        Path(servers.file).write_text(text)
        with pytest.raises(ChatuiError, match=cause):
            toolbox.Toolbox(servers.file)


async def test_a_retry_after_a_call_offers_the_changed_file(servers, tmp_path):
    (notes := tmp_path / "a.txt").write_text("plum")
    flags = {"mcp": servers.file, "allow_tool": ["repeat"]}
    async with chat_app(call("repeat", text="x"), "Done.", flags=flags, context=8192) as app:
        await app.send(f"read @{notes} ")
        await app.see("Done.")
        await app.idle()
        notes.write_text("pear")
        await app.press("ctrl+r")
        assert "A file has changed" in app.words
