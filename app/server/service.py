"""The requests that use a model: admitting them, reading them, and ending them when their client leaves."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from chatui.app.config import LayeredSettings
from chatui.app.server import limits
from chatui.app.server.body import decode_body, read_body
from chatui.app.server.dialects.dialect import Dialect
from chatui.app.server.errors import ApiError, as_api_error
from chatui.app.server.exchange import Exchange
from chatui.app.server.models import Models
from chatui.app.server.reply import Reply, send_json
from chatui.engines.core.errors import ContextOverflow


class Observer(Protocol):
    """It is called on the server's thread."""

    top_logprobs: int
    """How many it needs of each token."""

    def began(self, exchange: Exchange) -> None: ...

    def ended(self, exchange: Exchange) -> None: ...


class Service:
    def __init__(self, models: Models, defaults: LayeredSettings, observer: Observer) -> None:
        self.models, self._defaults, self._observer = models, defaults, observer
        self._admitted = 0
        self._stopping = asyncio.Event()
        self._readers = ThreadPoolExecutor(2, "chatui-request")  # Few, as a picture takes memory to decode.

    def stop(self) -> None:
        self._stopping.set()
        self._readers.shutdown(wait=False, cancel_futures=True)

    async def answer(self, kind: type[Dialect], counts_only: bool, scope: Scope, receive: Receive, send: Send) -> None:
        if self._admitted >= limits.REQUESTS:
            message = f"{limits.REQUESTS} requests are running or waiting. Try again in {limits.RETRY_AFTER_S} seconds."
            raise ApiError(429, "queue_full", message, limits.RETRY_AFTER_S)
        self._admitted += 1
        try:
            request = Request(scope, receive)
            body = await read_body(request)
            exchange = Exchange(scope["path"], request.headers.get("user-agent", ""), body)
            if counts_only:
                await self._while_wanted(self._count_tokens(kind, exchange, send), receive)
            else:
                await self._generate(kind, exchange, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._admitted -= 1

    async def _generate(self, kind: type[Dialect], exchange: Exchange, receive: Receive, send: Send) -> None:
        reply = None

        async def work() -> None:
            nonlocal reply
            reply = Reply(await self._read(kind, exchange), send)
            await reply.run(self.models, self._defaults, self._observer.top_logprobs)

        self._observer.began(exchange)
        try:
            await self._while_wanted(work(), receive)
        except Exception as error:
            failure = as_api_error(error)
            # A copy, as the frames of the one that was raised hold the model.
            exchange.error = ApiError(failure.status, failure.code, str(failure), failure.retry_after_s)
            if not (reply and reply.has_begun):
                raise failure from None
            await reply.fail(failure)
        finally:
            exchange.is_over = True
            self._observer.ended(exchange)

    async def _count_tokens(self, kind: type[Dialect], exchange: Exchange, send: Send) -> None:
        (request,) = (await self._read(kind, exchange)).request.prompts
        async with self.models.lease(exchange.model_name) as lease:
            try:
                count = len((await asyncio.wrap_future(self._readers.submit(lease.model.prompt, request))).ids)
            except ContextOverflow as overflow:
                count = overflow.tokens
        await send_json(send, 200, {"input_tokens": count})

    async def _read(self, kind: type[Dialect], exchange: Exchange) -> Dialect:
        reading = self._readers.submit(lambda: kind(decode_body(exchange.body), self._defaults, exchange))
        dialect = await asyncio.wrap_future(reading)
        exchange.notices += dialect.request.notices
        exchange.model_name = await self.models.find(dialect.request.model)
        return dialect

    async def _while_wanted(self, work: Awaitable[None], receive: Receive) -> None:
        """Cancels it as soon as the client leaves, or the server stops."""
        working, leaving, stopping = tasks = [
            asyncio.ensure_future(one) for one in (work, receive(), self._stopping.wait())
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            is_stopped = self._stopping.is_set() and not working.done()
            for task in (leaving, stopping, working):
                task.cancel()
            await asyncio.wait([working])
        if is_stopped:
            raise ApiError(503, "server_stopped", "The server is stopping.", limits.RETRY_AFTER_S)
        with suppress(asyncio.CancelledError):
            working.result()


@dataclass
class Endpoint:
    """Starlette gives an object, unlike a function, the ASGI call itself."""

    call: Callable[[Scope, Receive, Send], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.call(scope, receive, send)
