"""The listening socket, and uvicorn on a thread of its own."""

import asyncio
import socket
import threading
from collections.abc import Callable
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from chatui.app.server import limits
from chatui.app.server.access import Access
from chatui.app.server.routes import application
from chatui.app.server.service import Service
from chatui.engines.core.errors import ChatuiError

_SHUTDOWN_S = 2


class _ImpatientProtocol(H11Protocol):
    """uvicorn would wait for ever for a request's headers, and for a client that has stopped reading."""

    _for_headers: asyncio.TimerHandle | None = None
    _for_reading: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        self._await_headers()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._for_reading = self.loop.call_later(limits.SLOW_CLIENT_S, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._for_reading)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._for_headers)
        _cancel(self._for_reading)
        super().connection_lost(exc)

    def _await_headers(self) -> None:
        previous = self.cycle

        def abort_if_none_came() -> None:
            if self.cycle is previous:
                self.transport.abort()

        _cancel(self._for_headers)
        self._for_headers = self.loop.call_later(limits.SLOW_CLIENT_S, abort_if_none_came)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()


class Listener:
    def __init__(self, access: Access) -> None:
        """Takes the port at once, so that a busy one is reported before a model is loaded."""
        self.access, is_ipv6 = access, ":" in access.host
        try:
            family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
            self._socket = socket.create_server((access.host, access.port), family=family)
        except (OSError, UnicodeError, TypeError) as error:
            cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
            raise ChatuiError(
                f"Cannot listen on {access.host}, port {access.port}: {cause}. Choose another port or host."
            ) from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        host = "localhost" if access.host in ("", "0.0.0.0", "::") else f"[{access.host}]" if is_ipv6 else access.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"
        self._stop: Callable[[], None] = lambda: None

    def start(self, service: Service, on_start: Callable[[], None] = lambda: None) -> None:
        """`on_start` is called on the server's thread."""
        config = uvicorn.Config(
            application(service, self.access),
            http=_ImpatientProtocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_concurrency=limits.CONNECTIONS,
            timeout_keep_alive=int(limits.SLOW_CLIENT_S),
            timeout_graceful_shutdown=_SHUTDOWN_S,
        )
        server, loop = uvicorn.Server(config), asyncio.new_event_loop()

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                loop.call_soon(on_start)
                runner.run(server.serve([self._socket]))

        def stop() -> None:
            loop.call_soon_threadsafe(service.stop)
            server.should_exit = True
            thread.join(2 * _SHUTDOWN_S)

        thread = threading.Thread(target=run, name="chatui-server", daemon=True)
        thread.start()
        self._stop = stop

    def close(self) -> None:
        """Requests that still run get an error that says so."""
        stop, self._stop = self._stop, lambda: None
        stop()
        self._socket.close()
