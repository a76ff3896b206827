"""One MCP server through the official SDK, which takes a second to import."""

import os
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from chatui.app.logs import open_log
from chatui.app.tools.servers import Server
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import user_path

MAX_TOOLS = 500


@asynccontextmanager
async def connected(server: Server) -> AsyncIterator[Client]:
    async with AsyncExitStack() as stack:
        transport: Any
        if server.command:
            transport = stdio_client(_parameters(server), errlog=stack.enter_context(open_log()))
        elif server.type == "sse":
            transport = sse_client(server.url, server.headers)
        else:
            http = await stack.enter_async_context(httpx2.AsyncClient(headers=server.headers, timeout=None))
            transport = streamable_http_client(server.url, http_client=http)
        yield await stack.enter_async_context(Client(transport))


def _parameters(server: Server) -> StdioServerParameters:
    folder = user_path(server.cwd or ".").absolute()
    named = user_path(server.command)
    program = shutil.which(folder / named if os.sep in server.command else named, path=server.env.get("PATH"))
    if program is None:
        raise ChatuiError(f"there is no program {server.command}")
    supervisor = str(Path(__file__).with_name("supervisor.py"))
    command = [sys.executable, "-I", supervisor, str(os.getpid()), os.fspath(program), *server.args]
    return StdioServerParameters(command=command[0], args=command[1:], env=server.env, cwd=folder)


async def list_tools(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor and len(tools) <= MAX_TOOLS:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    if len(tools) > MAX_TOOLS:
        raise ChatuiError(f"it has more than {MAX_TOOLS} tools")
    return tools


def text_of(result: types.CallToolResult) -> str:
    parts = [_text_of_block(block) for block in result.content]
    if not parts and result.structured_content is not None:
        return result.model_dump_json(include={"structured_content"})
    return "\n".join(parts)


def _text_of_block(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return str(block.uri)
    if isinstance(block, types.EmbeddedResource) and isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    return f"[{block.type}: left out, since only text is passed on]"
