"""The real launch, over a scripted model that runs several replies at once and may call a tool that never ends."""

import json
import sys
import time
from pathlib import Path

from chatui.app.config import Config
from chatui.app.tui.launch import launch
from support.scripted import BatchingEngine, scripted_model


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def mcp_file(folder):
    server = {"command": sys.executable, "args": ["-P", str(Path(__file__).with_name("tool_server.py"))]}
    server["env"] = {"CALLS": str(folder / "calls")}
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"test": server}}))
    return str(folder / "mcp.json")


class SlowEngine(BatchingEngine):
    def step(self, feeds):
        time.sleep(0.002)
        return super().step(feeds)


def main(during, folder):
    script = call("hang") if during == "call" else "".join(f"w{number} " for number in range(20_000))
    flags = {"mcp": mcp_file(Path(folder)), "allow_tool": ("hang",)} if during == "call" else {}
    engine = SlowEngine(script, parallel=4, context=1_000_000)
    launch("busy", flags, Config(), lambda name, options, monitor: scripted_model(name=name, engine=engine))


if __name__ == "__main__":
    main(*sys.argv[1:])
