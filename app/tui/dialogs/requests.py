"""The requests that the server's clients have made, newest first."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import msgspec
from textual.widget import Widget

from chatui.app.safe_text import one_line
from chatui.app.server.client_lines import client_lines
from chatui.app.server.exchange import Exchange
from chatui.app.session.served_chat import last_words
from chatui.app.session.session import Session
from chatui.app.tui.toolkit.choice_list import Choice, matching
from chatui.app.tui.toolkit.list_dialog import ListDialog
from chatui.app.tui.toolkit.pager import Pager
from chatui.app.tui.toolkit.rows import Span, paragraph

_REFRESH_S = 0.5
_BODY_SHOWN = 200_000


class RequestList(ListDialog[Exchange]):
    def __init__(self, session: Session, copy: Callable[[str, str], None]) -> None:
        assert session.sharing
        self._session, self._sharing, self._copy = session, session.sharing, copy
        url = self._sharing.listener.url
        hints = [("enter", "open", "enter"), ("^b", "body", "ctrl+b"), ("^l", "clients", "ctrl+l")]
        super().__init__(
            f"Serving at {url}",
            session.open_request,
            empty=f"No request to show. Point a client at {url}/v1. Ctrl+L has the lines for common ones.",
            hints=[*hints, ("^d", "stop", "ctrl+d")],
        )

    def body(self) -> Iterable[Widget]:
        self.set_interval(_REFRESH_S, self._follow)
        return super().body()

    def find(self, query: str) -> Sequence[Choice[Exchange]]:
        return matching(map(_choice, reversed(self._sharing.exchanges.copy())), query)

    def choose(self, exchange: Exchange) -> None:
        if exchange.choices:
            super().choose(exchange)
        else:  # It was refused, or is still being read.
            self._show_body(exchange)

    def take_action(self, action: str) -> bool:
        if action == "ctrl+b" and self.list.current:
            self._show_body(self.list.current.value)
        elif action == "ctrl+l":
            self._show_clients()
        elif action == "ctrl+d":
            self.close()
            self._session.stop_serving()
        else:
            return super().take_action(action)
        return True

    def _follow(self) -> None:
        """A cursor that was moved stays on its request while new ones come in above it."""
        choices, current = self.find(self.field.value), self.list.current if self.list.index else None
        if choices != self.list.choices:
            place = next((at for at, choice in enumerate(choices) if current and choice.value is current.value), 0)
            self.list.show(choices, place)

    def _show_body(self, exchange: Exchange) -> None:
        body = exchange.body
        with suppress(msgspec.DecodeError, RecursionError):
            body = msgspec.json.format(body)
        text = body.decode(errors="replace")
        cut = f"\n… and {len(text) - _BODY_SHOWN:,} more characters" if len(text) > _BODY_SHOWN else ""
        failure = f"{exchange.error}\n\n" if exchange.error else ""
        self._show_text(f"POST {exchange.route}", failure + text[:_BODY_SHOWN] + cut, text, "the request")

    def _show_clients(self) -> None:
        listener = self._sharing.listener
        lines = client_lines(listener.url, self._sharing.model_name, listener.access.key_env)
        text = "\n\n".join(f"# {clients}\n{line}" for clients, line in lines)
        self._show_text("Pointing a client here", text, text, "the lines")

    def _show_text(self, title: str, shown: str, whole: str, subject: str) -> None:
        keys = {"c": lambda: self._copy(whole, subject)}
        self.app.push_screen(Pager(title, lambda width: paragraph(shown, width), hints=[("c", "copy", "c")], keys=keys))


def _choice(exchange: Exchange) -> Choice[Exchange]:
    clock = time.strftime("%H:%M:%S", time.localtime(exchange.created))
    client = one_line(exchange.client.partition(" ")[0], 24)
    facts = filter(None, [*exchange.figures, exchange.route.removeprefix("/v1/"), client])
    label = one_line(last_words(exchange), 200) or exchange.route
    return Choice(exchange, label, clock, below=(Span(" · ".join(facts), "bad" if exchange.error else "muted"),))
