"""The tools of all the user's MCP servers. Their connections live on one thread, and nothing here blocks."""

from __future__ import annotations

import asyncio
import re
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any, NamedTuple

from chatui.app.logs import log_exception, log_path
from chatui.app.tools.servers import Server, read_servers
from chatui.engines.core.background import run_in_background
from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.core.paths import user_path
from chatui.engines.core.tools import Tool

if TYPE_CHECKING:
    from mcp import Client, types

CONNECT_TIMEOUT_S = 60
CALL_TIMEOUT_S = 120
_CLOSE_TIMEOUT_S = 5


class Result(NamedTuple):
    text: str
    is_error: bool = False


class _Offer(NamedTuple):
    tool: Tool
    server: str
    client: Client
    own_name: str


class Toolbox:
    def __init__(self, file: str = "", allowed: tuple[str, ...] = ()) -> None:
        """Starts the servers that `file` names, if there is one. `allowed` tools run without a question."""
        self.allowed = set(allowed)
        self.problems: list[str] = []
        self.failed = False
        """Whether a whole server is among the problems."""
        servers = read_servers(user_path(file)) if file else {}
        self.is_ready = not servers
        self._offers: dict[str, _Offer] = {}
        self._thread: Future[None] | None = None
        if servers:
            self._loop = asyncio.new_event_loop()
            self._main = self._loop.create_task(self._serve(servers))
            self._thread = run_in_background(self._run, "chatui-mcp")

    @property
    def tools(self) -> tuple[Tool, ...]:
        return tuple(offer.tool for offer in self._offers.values())

    def server_of(self, name: str) -> str | None:
        return self._offers[name].server if name in self._offers else None

    def call(self, name: str, arguments: dict[str, Any]) -> Future[Result]:
        """Cancelling the future cancels the call."""
        return asyncio.run_coroutine_threadsafe(self._call(self._offers[name], arguments), self._loop)

    def close(self) -> None:
        """A server that takes longer is killed by its supervisor when this process ends."""
        thread, self._thread = self._thread, None
        if thread and not thread.done():
            self._loop.call_soon_threadsafe(self._main.cancel)
            wait([thread], _CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(asyncio.wait([self._main]))
        finally:
            self.is_ready = True
            self._loop.close()

    async def _serve(self, servers: dict[str, Server]) -> None:
        async with asyncio.TaskGroup() as group:
            listings = {name: self._loop.create_future() for name in servers}
            for name, server in servers.items():
                group.create_task(self._hold(name, server, listings[name]))
            for name, listing in listings.items():  # In the file's order, so that the prompt is always the same.
                client, tools = await asyncio.shield(listing)
                for tool in tools:
                    self._offer(name, client, tool)
            self.is_ready = True
            await asyncio.Event().wait()

    async def _hold(self, name: str, server: Server, listing: asyncio.Future[Any]) -> None:
        try:
            from chatui.app.tools.connection import connected, list_tools

            async with asyncio.timeout(CONNECT_TIMEOUT_S) as limit, connected(server) as client:
                listing.set_result((client, await list_tools(client)))
                limit.reschedule(None)
                await asyncio.Event().wait()
        except Exception as error:
            log_exception(error)
            cause, self.failed = _cause(error, CONNECT_TIMEOUT_S), True
            self.problems.append(f"The MCP server {name} failed: {cause}. Its output is in {log_path()}.")
            if not listing.done():
                listing.set_result((None, []))

    def _offer(self, server: str, client: Client, tool: types.Tool) -> None:
        name = tool.name if tool.name not in self._offers else f"{server}_{tool.name}"
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
        try:
            if name in self._offers:
                raise ChatuiError("Another has that name.")
            self._offers[name] = _Offer(
                Tool(name, tool.description or "", tool.input_schema), server, client, tool.name
            )
        except ChatuiError as error:
            self.problems.append(f"The tool {tool.name} of {server} is left out. {error}")

    async def _call(self, offer: _Offer, arguments: dict[str, Any]) -> Result:
        from chatui.app.tools.connection import text_of

        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                result = await offer.client.call_tool(offer.own_name, arguments)
            return Result(text_of(result), result.is_error)
        except Exception as error:
            return Result(f"{offer.server} failed: {_cause(error, CALL_TIMEOUT_S)}.", is_error=True)


def _cause(error: BaseException, timeout_s: float) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"it gave no answer in {timeout_s:g} seconds" if isinstance(error, TimeoutError) else summary(error)
