"""`chatui serve`: the engine behind OpenAI's and Anthropic's APIs."""

import os
import sys
import threading
import time
from contextlib import closing
from typing import TYPE_CHECKING

import click

from chatui.app.cli import completion
from chatui.app.cli.options import app_options, given, loading_options, reply_options, server_options
from chatui.app.cli.reporter import Reporter
from chatui.app.cli.signals import cancel_on_signals
from chatui.app.config import layer, read_config
from chatui.app.logs import stderr_to_log
from chatui.app.safe_text import one_line
from chatui.engines.backends.remote.loader import is_remote
from chatui.engines.core.errors import ChatuiError

if TYPE_CHECKING:
    from chatui.app.server.exchange import Exchange
    from chatui.app.server.listener import Listener


@click.command("serve")
@click.argument("model", required=False, shell_complete=completion.models)
@server_options
@loading_options
@app_options
@reply_options
def serve_command(model: str | None, **flags: object) -> None:
    """Serve the models on this machine through OpenAI's and Anthropic's APIs.

    MODEL is loaded at once, and answers requests that name none. The generating flags apply where a request is silent.
    """
    from chatui.app.server.access import Access
    from chatui.app.server.listener import Listener
    from chatui.app.server.model_pool import ModelPool
    from chatui.app.server.service import Service

    settings = layer(read_config(), given(flags))
    name, options = model or settings.values.get("model", ""), settings.load_options()
    if is_remote(name, options):
        raise ChatuiError("Only models on this machine are served. Point your client at that server itself.")
    settings.request(())  # A wrong --schema is reported now, and not to each client.
    with stderr_to_log() as stderr, closing(Listener(Access.of(settings.values))) as listener:
        reporter, is_stopped = Reporter(stderr), threading.Event()
        pool = ModelPool(options, settings.values.get("idle_minutes"), reporter.notice)
        try:
            default = pool.preload(name, reporter) if name else ""
            with cancel_on_signals(is_stopped.set):
                listener.start(Service(pool, settings, _RequestLines(reporter)), pool.start_timers)
                reporter.wipe()
                _announce(listener, default)
                is_stopped.wait()
        finally:
            reporter.wipe()
            listener.close()
            if not pool.close() and sys.exception() is None:
                os._exit(0)  # A load cannot be stopped inside a library, and the interpreter would wait for it.


def _announce(listener: "Listener", model: str) -> None:
    from chatui.app.server.client_lines import client_lines

    access = listener.access
    lines = [f"Serving {one_line(model) or 'the models on this machine'} at {listener.url}. Ctrl+C stops it."]
    if not access.is_loopback:
        lines.append("Other machines can reach it, with the key. The key and the prompts travel unencrypted.")
    if not model:
        lines.append(f"{listener.url}/v1/models lists the names for MODEL.")
    for clients, line in client_lines(listener.url, model, access.key_env):
        lines += ["", f"# {clients}", line]
    click.echo("\n".join([*lines, ""]))


class _RequestLines:
    """A line on stderr for each request, with nothing of what it said."""

    top_logprobs = 0

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._told: set[str] = set()

    def began(self, exchange: "Exchange") -> None:
        pass

    def ended(self, exchange: "Exchange") -> None:
        for notice in exchange.notices:
            if notice not in self._told:
                self._told.add(notice)
                self._reporter.notice(notice)
        facts = filter(None, [exchange.route, one_line(exchange.model_name), *exchange.figures])
        self._reporter.write(f"{time.strftime('%H:%M:%S')} {' · '.join(facts)}\n")
