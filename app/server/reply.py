"""Answering one request: it waits for its model, runs, and goes out whole or as a stream."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack

import msgspec
from starlette.types import Send

from chatui.app.config import LayeredSettings
from chatui.app.server import limits
from chatui.app.server.dialects.dialect import Dialect
from chatui.app.server.errors import ApiError
from chatui.app.server.models import Models

_FLUSH_S = 0.05
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


class Reply:
    """A stream's headers wait for the prompt, so that an overflow is an HTTP error, but not for long."""

    def __init__(self, dialect: Dialect, send: Send) -> None:
        self._dialect, self._exchange, self._send = dialect, dialect.exchange, send
        self.has_begun = False
        self._sent_at = time.monotonic()

    async def run(self, models: Models, defaults: LayeredSettings, top_logprobs: int) -> None:
        dialect, exchange = self._dialect, self._exchange
        async with AsyncExitStack() as stack:
            leasing = asyncio.create_task(stack.enter_async_context(models.lease(exchange.model_name)))
            stack.callback(leasing.cancel)
            while not (await asyncio.wait([leasing], timeout=self._until_keep_alive))[0]:
                await self._stream([])
            model, worker = leasing.result()
            dialect.vocabulary = model.tokenizer
            stack.callback(exchange.cancel)
            exchange.submit(dialect.request, model, worker, defaults.sampling(model.defaults), top_logprobs)
            while not exchange.is_complete:
                is_flowing = any(choice.tokens for choice in exchange.choices)
                await exchange.wait(_FLUSH_S if is_flowing and dialect.request.stream else self._until_keep_alive)
                await self._pass_on()
        if dialect.request.stream:
            await self._stream(dialect.end(), is_last=True)
        else:
            await send_json(self._send, 200, dialect.whole())

    async def fail(self, error: ApiError) -> None:
        await self._write(self._dialect.fail(error), is_last=True)

    @property
    def _until_keep_alive(self) -> float:
        if not self._dialect.request.stream:
            return 1.0  # The app's list of requests follows its progress.
        return max(self._sent_at + limits.KEEP_ALIVE_S - time.monotonic(), 0)

    async def _pass_on(self) -> None:
        events: list[bytes] = []
        try:
            for choice, piece in self._exchange.drain():
                if self._dialect.request.stream:
                    if not self.has_begun:
                        await self._begin()
                    events += self._dialect.stream(choice, piece)
        finally:
            if events:  # Also the text from before an error.
                await self._stream(events)
        await self._stream([])

    async def _stream(self, events: Iterable[bytes], *, is_last: bool = False) -> None:
        """Without events, it sends a keep-alive if one is due."""
        data = b"".join(events)
        if not data and self._until_keep_alive == 0:
            if not self.has_begun:
                await self._begin()
            data = self._dialect.keep_alive()
        if data:
            await self._write(data, is_last)

    async def _begin(self) -> None:
        self.has_begun = True
        await self._send({"type": "http.response.start", "status": 200, "headers": _encoded(_STREAM_HEADERS)})
        if data := b"".join(self._dialect.begin()):
            await self._write(data, is_last=False)

    async def _write(self, data: bytes, is_last: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
        self._sent_at = time.monotonic()


async def send_json(send: Send, status: int, content: object, headers: dict[str, str] | None = None) -> None:
    body = msgspec.json.encode(content)
    headers = {"content-type": "application/json", "content-length": str(len(body)), **(headers or {})}
    await send({"type": "http.response.start", "status": status, "headers": _encoded(headers)})
    await send({"type": "http.response.body", "body": body})


def _encoded(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]
