"""The model picker: a filter, one of several lists, and a pane about the chosen row."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from textual import events
from textual.containers import Container
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Input

from chatui.app.safe_text import one_line
from chatui.app.store.records import Value
from chatui.app.tui.picker import actions
from chatui.app.tui.picker.details import Details
from chatui.app.tui.picker.downloads import DownloadBar
from chatui.app.tui.picker.items import Item
from chatui.app.tui.picker.model_info import Knowledge
from chatui.app.tui.picker.questions import quant_setting, removal
from chatui.app.tui.picker.rows import ModelList
from chatui.app.tui.picker.views import servers
from chatui.app.tui.picker.views.folder import FolderView
from chatui.app.tui.picker.views.home import Everything
from chatui.app.tui.picker.views.view import View
from chatui.app.tui.toolkit.dialog import Dialog
from chatui.app.tui.toolkit.editor import line_input
from chatui.app.tui.toolkit.line import Hint, Line, hint_row
from chatui.app.tui.toolkit.plain_text import PlainText
from chatui.app.tui.toolkit.rows import Row, Span, clipped
from chatui.engines.backends.remote.endpoints import Endpoint
from chatui.engines.core.errors import ChatuiError

WIDE_FROM = 120
_GATHER_S = 0.03


class ModelPicker(Dialog):
    CSS = files("chatui.assets").joinpath("picker.tcss").read_text(encoding="utf-8")
    field: Input

    def __init__(self, downloads: DownloadBar, on_choose: Callable[[str], None], title: str, warning: str) -> None:
        super().__init__(title, ())
        self.session, self.downloads, self._on_choose = downloads.session, downloads, on_choose
        self._loop, self._is_stale = asyncio.get_running_loop(), False
        self.knowledge = Knowledge(self.session, self._answered)
        self.field = line_input()
        self.list = ModelList(self.knowledge, downloads, self._moved)
        self.details = Details(self.knowledge, downloads, lambda: self.list.item)
        self.hints = Line(self._hint_row, id="hints")
        self._status = Line(self._status_row, id="finding")
        self._warning = PlainText(warning, id="warning")
        self._warning.display = bool(warning)
        self._said = ""
        self.awaited: Item | None = None
        """Enter was pressed on this row before the Hub had answered about it."""
        self._has_moved = False
        self._home = Everything(self, title)
        self._views: list[View] = [self._home]
        downloads.just_finished = None

    def body(self) -> Iterable[Widget]:
        return self._warning, self.field, self._status, Container(self.list, self.details, id="panes")

    def on_mount(self) -> None:
        self.downloads.watcher = lambda ended: self.start_over(in_place=True) if ended else self._refill()
        self.set_class(self.app.size.width >= WIDE_FROM, "wide")
        self._show_view()

    def on_unmount(self) -> None:
        self.downloads.watcher = None
        self.knowledge.close()

    def on_resize(self, event: events.Resize) -> None:
        self.set_class(event.size.width >= WIDE_FROM, "wide")

    def take_action(self, action: str) -> bool:
        if action.startswith("choose "):  # A first click shows a row, and a second takes it.
            before, self.list.index = self.list.index, int(action.split()[1])
            action = "enter" if before == self.list.index else "look"
        if self.list.move(action):
            return True
        if not (act := self._act_for(action)):
            return super().take_action(action)
        self._said, self.awaited = "", None
        try:
            act()
        except ChatuiError as error:
            self._said = str(error)
        self._refill()
        return True

    def _act_for(self, action: str) -> Callable[[], None] | None:
        acts = {"ctrl+o": self.browse, "ctrl+n": self.add_server, "look": self._moved}
        if len(self._views) > 1:
            acts["escape"] = self._back
        if item := self.list.item:
            acts["enter"] = lambda: actions.take(self, item)
            acts["tab"] = lambda: actions.next_quant(self, item)
            acts["ctrl+t"] = lambda: actions.next_context(self, item)
            acts["ctrl+d"] = (removal(self, item) or ("", self._moved))[1]
            if action.startswith("quant "):
                acts[action] = lambda: self.choose_setting(item.name, "quant", quant_setting(action.split()[1]))
        return acts.get(action)

    def edited(self) -> None:
        view = self._views[-1]
        if self.field.value != view.query:
            view.query, self._said, self.awaited, self._has_moved = self.field.value, "", None, False
            self._refill(in_place=False)

    def enter(self, view: View) -> None:
        """One folder takes the place of another, so that Esc leaves the browser."""
        if type(view) is type(self._views[-1]):
            self._views.pop()
        elif self.list.item:
            self._views[-1].start = [self.list.item.name]
        self._views.append(view)
        self._show_view()

    def start_over(self, *, in_place: bool = False) -> None:
        """Look at the disk and the config file again."""
        self._home.look_again()
        if in_place:
            self._refill()
        else:
            self._views, self._home.query, self._home.start = [self._home], "", ()
            self._show_view()

    def browse(self) -> None:
        self.enter(FolderView(self, Path()))

    def add_server(self) -> None:
        servers.ask_for_address(self)

    def show_server(self, endpoint: Endpoint) -> None:
        self.start_over()
        self._home.query = f"Server {endpoint.name}"
        self._show_view()

    def ask_again(self, item: Item) -> None:
        self.knowledge.ask_again(item)

    def choose_setting(self, model: str, key: str, value: Value) -> None:
        self.knowledge.chosen.setdefault(model, {})[key] = value
        self._refill()

    def keep_settings(self, model: str) -> None:
        self.session.settings.prepare(model, self.knowledge.chosen.get(model, {}))

    def load(self, model: str) -> None:
        self.keep_settings(model)
        self.close()
        self._on_choose(model)

    def say(self, text: str) -> None:
        self._said = text
        self._status.redraw()

    def _back(self) -> None:
        self._views.pop()
        self._show_view()

    def _show_view(self) -> None:
        view = self._views[-1]
        self.field.value, self.field.placeholder, self._has_moved = view.query, view.placeholder, False
        self.field.cursor_position = len(view.query)
        self.query_one("#box").border_title = Content(one_line(view.title))
        self.list.fill(view.find(view.query), view.start, in_place=False)
        self._has_moved = bool(view.query)
        self._redraw()

    def _refill(self, *, in_place: bool = True) -> None:
        """An answer that arrives never moves the user off the row that they went to."""
        view, item = self._views[-1], self.list.item
        items = view.find(view.query)
        wanted = [item.name] if item and self._has_moved else () if view.query else view.start
        self.list.fill(items, wanted, in_place=in_place and (self._has_moved or not view.query))
        self._redraw()

    def _moved(self) -> None:
        self._has_moved, self.awaited, self._said = True, None, ""
        self._redraw()

    def _redraw(self) -> None:
        for canvas in (self.list, self.details, self._status, self.hints):
            canvas.redraw()

    def _answered(self) -> None:
        """Called on other threads. Answers that come close together share one redraw."""
        if not self._is_stale:
            self._is_stale = True
            with suppress(RuntimeError):  # The app has ended.
                self._loop.call_soon_threadsafe(self._loop.call_later, _GATHER_S, self.call_later, self._catch_up)

    def _catch_up(self) -> None:
        self._is_stale = False
        item = self.awaited
        self._has_moved |= item is not None
        self._refill()
        if item and self.app.screen is self and not self.knowledge.facts(item).is_pending:
            self.awaited = None
            actions.take(self, item, was_awaited=True)
            self.downloads.on_change()

    def _status_row(self, width: int) -> Row:
        text, ink = (self._said, "warn") if self._said else (self._views[-1].status, "muted italic")
        return clipped([Span("  "), Span(one_line(text, 400), ink)], width)

    def _hint_row(self, width: int) -> Row:
        hints: list[Hint] = []
        if item := self.list.item:
            hints += actions.hints(self, item)
            hints += [("^d", removable[0], "ctrl+d")] if (removable := removal(self, item)) else []
        hints.append(("esc", "back" if len(self._views) > 1 else "close", "escape"))
        return hint_row([*hints, ("^o", "browse", "ctrl+o"), ("^n", "add a server", "ctrl+n")], width)
