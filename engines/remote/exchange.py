"""One HTTP request, read on a thread of its own so that the caller can give it up at any moment.

It uses http.client, which follows no redirect (a key stays with its endpoint) and lends its socket (closing that is
what tells a server to stop generating).
"""

import http.client
import json
import socket
import threading
import time
import urllib.request
from base64 import b64encode
from collections.abc import Generator
from contextlib import suppress
from queue import Empty, SimpleQueue
from urllib.parse import unquote, urlsplit

from chatui.engines.errors import ChatuiError
from chatui.engines.remote import faults
from chatui.engines.remote.endpoints import Endpoint

MAX_LINE_BYTES = 16_000_000
_MAX_ERROR_BYTES = 100_000
_POLL_S = 0.05


def exchange(endpoint: Endpoint, path: str, body: object = None, timeout: float = 0) -> Generator[str | None]:
    """The lines of the answer, with `None` for each short wait. Closing the generator closes the connection."""
    timeout = timeout or endpoint.timeout
    reader = _Reader(endpoint, path, body, timeout)
    reader.start()
    heard = time.monotonic()
    try:
        while True:
            try:
                item = reader.items.get(timeout=_POLL_S)
            except Empty:
                if time.monotonic() - heard > timeout:
                    raise faults.timed_out(endpoint, timeout) from None
                yield None
                continue
            if item is None:
                return
            if isinstance(item, ChatuiError):
                raise item
            yield item
            heard = time.monotonic()
    finally:
        reader.hang_up()


class _Reader(threading.Thread):
    def __init__(self, endpoint: Endpoint, path: str, body: object, timeout: float) -> None:
        super().__init__(name="chatui-remote", daemon=True)
        self.items: SimpleQueue[str | ChatuiError | None] = SimpleQueue()
        self._endpoint, self._path = endpoint, urlsplit(endpoint.url).path + path
        self._body = None if body is None else json.dumps(body).encode()
        self._headers = {"Content-Type": "application/json", "User-Agent": "chatui"}
        if key := endpoint.key():
            self._headers["Authorization"] = f"Bearer {key}"
        self._timeout = 2 * timeout + 1  # The caller gives up first.
        self._socket: socket.socket | None = None
        self._unwanted = False

    def hang_up(self) -> None:
        self._unwanted = True
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def run(self) -> None:
        connection = response = None
        try:
            connection = _connection(self._endpoint.url, self._timeout)
            connection.connect()
            self._socket = connection.sock
            if not self._unwanted:
                connection.request("POST" if self._body else "GET", self._path, self._body, self._headers)
                with connection.getresponse() as response:
                    self._read(response)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.items.put(faults.dropped(self._endpoint) if response else faults.unreachable(self._endpoint, error))
        finally:
            self.items.put(None)
            if connection:
                connection.close()

    def _read(self, response: http.client.HTTPResponse) -> None:
        if response.status != 200:
            said = response.read(_MAX_ERROR_BYTES).decode(errors="replace")
            self.items.put(faults.refusal(self._endpoint, response.status, said, response.getheader("Retry-After", "")))
            return
        while not self._unwanted and (line := response.readline(MAX_LINE_BYTES)):
            self.items.put(line.decode(errors="replace"))


def _connection(url: str, timeout: float) -> http.client.HTTPConnection:
    """Only https goes through a proxy: a tunnel keeps the key and the chat from it."""
    parts = urlsplit(url)
    if parts.scheme == "http":
        return http.client.HTTPConnection(parts.netloc, timeout=timeout)
    address = urllib.request.getproxies().get("https")
    if not address or parts.hostname in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(parts.netloc):
        return http.client.HTTPSConnection(parts.netloc, timeout=timeout)
    proxy = urlsplit(address if "://" in address else f"http://{address}")
    connection = http.client.HTTPSConnection(proxy.hostname or "", proxy.port or 80, timeout=timeout)
    login = b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
    connection.set_tunnel(parts.netloc, headers={"Proxy-Authorization": f"Basic {login}"} if proxy.username else None)
    return connection
