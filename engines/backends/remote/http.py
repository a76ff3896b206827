"""One HTTP request. It runs as a task on a thread of its own, so that the caller can cancel it at any moment.

Cancelling closes the connection, which is what tells a server to stop generating. No redirect is followed: a key
stays with its endpoint.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import httpx2

from chatui.engines.backends.remote import errors
from chatui.engines.backends.remote.endpoints import Endpoint
from chatui.engines.core.background import POLL_S, run_in_background, stream_from
from chatui.engines.core.errors import ChatuiError

T = TypeVar("T")
MAX_BODY_CHARACTERS = 16_000_000
_MAX_ERROR_CHARACTERS = 100_000
_MAX_QUEUED_ITEMS = 256


class _DaemonExecutor(ThreadPoolExecutor):
    """asyncio looks up host names on its executor, and a lookup that hangs must not delay the exit."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return run_in_background(partial(fn, *args, **kwargs), "chatui-dns")


def stream_request(
    endpoint: Endpoint, path: str, body: object, read: Callable[[AsyncIterator[str]], AsyncIterator[T]], timeout: float
) -> Generator[T | None]:
    """The items that `read` parses from the response, with `None` for each short wait.

    The `timeout` is for each of those items, so keep-alive bytes do not reset it.
    """
    items: SimpleQueue[object] = SimpleQueue()
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())
    task = loop.create_task(_request(endpoint, path, body, read, items))
    try:
        yield from stream_from(run_in_background(partial(_run, loop, task), "chatui-remote"), items, timeout)
    except TimeoutError:
        raise errors.timed_out(endpoint, timeout) from None
    finally:
        with suppress(RuntimeError):  # The loop is closed once the response has ended.
            loop.call_soon_threadsafe(task.cancel)


def get_json(endpoint: Endpoint, path: str, timeout: float, check: Callable[[], None] = lambda: None) -> object:
    """`check` is called while waiting, and may raise to give up."""

    async def whole(pieces: AsyncIterator[str]) -> AsyncIterator[str]:
        yield await read_up_to(pieces, MAX_BODY_CHARACTERS)

    with closing(stream_request(endpoint, path, None, whole, timeout)) as waits:
        while (text := next(waits)) is None:
            check()
    try:
        return json.loads(text.lstrip("\ufeff"))
    except (ValueError, RecursionError):
        raise errors.malformed(endpoint, text) from None


async def read_up_to(pieces: AsyncIterator[str], limit: int) -> str:
    text = ""
    async for piece in pieces:
        text += piece
        if len(text) > limit:
            break
    return text


def _run(loop: asyncio.AbstractEventLoop, task: asyncio.Task[None]) -> None:
    with closing(loop), suppress(asyncio.CancelledError):
        try:
            loop.run_until_complete(task)
        finally:
            loop.run_until_complete(loop.shutdown_asyncgens())


async def _request(
    endpoint: Endpoint,
    path: str,
    body: object,
    read: Callable[[AsyncIterator[str]], AsyncIterator[T]],
    items: SimpleQueue[object],
) -> None:
    response = None
    try:
        headers = {"Content-Type": "application/json", "User-Agent": "chatui"}
        if key := endpoint.key():
            headers["Authorization"] = f"Bearer {key}"
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        async with (
            _client(endpoint) as client,
            client.stream(method, endpoint.url + path, headers=headers, content=content) as response,
        ):
            response.encoding = "utf-8"
            if not response.is_success:
                detail = await read_up_to(response.aiter_text(), _MAX_ERROR_CHARACTERS)
                raise errors.refusal(endpoint, response.status_code, detail, response.headers.get("Retry-After", ""))
            async for item in read(response.aiter_text()):
                items.put(item)
                while items.qsize() > _MAX_QUEUED_ITEMS:
                    await asyncio.sleep(POLL_S / 10)
    except ChatuiError as error:
        failure = error
    except (httpx2.SSEError, httpx2.DecodingError) as error:
        failure = errors.malformed(endpoint, str(error))
    except Exception as error:  # The proxy and TLS libraries beneath httpx let their own errors through.
        failure = errors.dropped(endpoint) if response else errors.unreachable(endpoint, error)
    else:
        return
    raise failure from None  # A library's error may quote the key.


def _client(endpoint: Endpoint) -> httpx2.AsyncClient:
    transport = httpx2.AsyncHTTPTransport(proxy=endpoint.proxy)
    return httpx2.AsyncClient(transport=transport, trust_env=False, follow_redirects=False, timeout=None)
