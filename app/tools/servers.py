"""The usual `mcpServers` file."""

from pathlib import Path

import msgspec
from msgspec import Struct

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_text

MAX_BYTES = 1_000_000


class Server(Struct, frozen=True):
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    type: str = ""
    disabled: bool = False


class _File(Struct, rename="camel"):
    mcp_servers: dict[str, Server]


def read_servers(path: Path) -> dict[str, Server]:
    try:
        servers = msgspec.json.decode(read_text(path, MAX_BYTES), type=_File).mcp_servers
    except (msgspec.DecodeError, RecursionError) as error:
        example = '{"mcpServers": {"time": {"command": "mcp-server-time"}}}'
        raise ChatuiError(f"{path} is not a list of MCP servers ({error}). Write it like {example}.") from error
    for name, server in servers.items():
        if bool(server.command) == bool(server.url):
            raise ChatuiError(f"The MCP server {name} in {path} needs either a command or a url.")
    return {name: server for name, server in servers.items() if not server.disabled}
