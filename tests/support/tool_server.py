"""An MCP server on stdio, or with a port on loopback. It notes each call in the file that CALLS names."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("test")


def note(line):
    with Path(os.environ["CALLS"]).open("a") as file:
        print(line, file=file)


@server.tool()
def repeat(text: str, times: int = 1) -> str:
    """Repeats a text."""
    note(text)
    return text * times


@server.tool()
def fail() -> str:
    raise ValueError("it broke")


@server.tool()
async def hang() -> str:
    note("hanging")
    await asyncio.sleep(600)


@server.tool()
def die() -> str:
    os._exit(1)


if __name__ == "__main__":
    if os.environ.get("STUBBORN"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        note(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
    if len(sys.argv) > 1:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
    if os.environ.get("STUBBORN"):
        signal.pause()
