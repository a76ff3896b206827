"""The model picker: a filter, one of several lists, and a pane about the chosen row."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path

from textual import events
from textual.containers import Container
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Input

from chatui.app.safe_text import one_line
from chatui.app.session.session import Session
from chatui.app.store.records import Value
from chatui.app.tui.picker.actions import RowActions
from chatui.app.tui.picker.details import Details
from chatui.app.tui.picker.downloads import DownloadBar
from chatui.app.tui.picker.model_info import ModelInfo
from chatui.app.tui.picker.model_list import ModelList
from chatui.app.tui.picker.views.folder import browse
from chatui.app.tui.picker.views.home import HomeView
from chatui.app.tui.picker.views.servers import add_server
from chatui.app.tui.picker.views.view import PickerView
from chatui.app.tui.toolkit.dialog import Dialog, PlainText
from chatui.app.tui.toolkit.editor import line_input
from chatui.app.tui.toolkit.line import Line, hint_row
from chatui.app.tui.toolkit.rows import Row, Span, clipped
from chatui.engines.core.errors import ChatuiError

WIDE_FROM = 120
_GATHER_S = 0.03


class ModelPicker(Dialog):
    """Its views and row actions see it only as a `Navigator`."""

    CSS = files("chatui.assets").joinpath("picker.tcss").read_text(encoding="utf-8")
    field: Input

    def __init__(
        self, session: Session, downloads: DownloadBar, on_choose: Callable[[str], None], title: str, warning: str
    ) -> None:
        super().__init__(title, ())
        self._session = session
        self._downloads = downloads
        self._on_choose = on_choose
        self._refill_is_due = False
        self._has_moved = False  # Whether the user chose the highlighted row, which a refill must then keep.
        self._problem = ""
        self._info = ModelInfo(session, self._on_answer)
        self._actions = RowActions(self._info, downloads, self, self._download, self._warn)
        self.field = line_input()
        self.list = ModelList(self._info, downloads, session.slot, self._on_move)
        self.hints = Line(self._hint_row, id="hints")
        self._details = Details(self._info, downloads, lambda: self.list.item)
        self._status = Line(self._status_row, id="finding")
        self._warning = PlainText(warning, id="warning")
        self._warning.display = bool(warning)
        recent = session.store.preferences.recent_models()
        self._home = HomeView(self, self._info, title, recent, downloads.running.keys())
        self._home.start = [downloads.just_finished, *recent]
        self._views: list[PickerView] = [self._home]
        downloads.just_finished = None

    def body(self) -> Iterable[Widget]:
        return self._warning, self.field, self._status, Container(self.list, self._details, id="panes")

    def on_mount(self) -> None:
        self._downloads.watcher = lambda ended: self.rescan() if ended else self._refill()
        self.set_class(self.app.size.width >= WIDE_FROM, "wide")
        self._show_view()

    def on_unmount(self) -> None:
        self._downloads.watcher = None
        self._info.close()

    def on_resize(self, event: events.Resize) -> None:
        self.set_class(event.size.width >= WIDE_FROM, "wide")

    def take_action(self, action: str) -> bool:
        if action.startswith("choose "):  # A first click highlights a row, and a second chooses it.
            index = int(action.split()[1])
            if index != self.list.index:
                self.list.index = index
                self._on_move()
                return True
            action = "enter"
        if self.list.move(action):
            return True
        if not (handler := self._handler_for(action)):
            return super().take_action(action)
        self._clear_pending()
        try:
            handler()
        except ChatuiError as error:
            self._warn(str(error))
        self._refill()
        return True

    def edited(self) -> None:
        view = self._views[-1]
        if self.field.value != view.query:
            view.query = self.field.value
            self._has_moved = False
            self._clear_pending()
            self._refill(in_place=False)

    def enter(self, view: PickerView) -> None:
        """One folder takes the place of another, so that Esc leaves the browser."""
        if type(view) is type(self._views[-1]):
            self._views.pop()
        elif self.list.item:
            self._views[-1].start = [self.list.item.name]
        self._views.append(view)
        self._show_view()

    def go_home(self, query: str = "") -> None:
        self._home.rescan()
        self._home.query, self._home.start = query, ()
        self._views = [self._home]
        self._show_view()

    def rescan(self) -> None:
        self._home.rescan()
        self._refill()

    def open_dialog(self, dialog: Dialog) -> None:
        self.app.push_screen(dialog)

    def choose_setting(self, model: str, key: str, value: Value) -> None:
        self._info.chosen.setdefault(model, {})[key] = value
        self._refill()

    def load(self, model: str) -> None:
        self._close_with(model)
        self._on_choose(model)

    def _download(self, model: str) -> None:
        """With a model in use, the download runs beside the chat. Without one, the load downloads it."""
        if self._session.slot.name:
            self._close_with(model)
            self._downloads.start(model)
        else:
            self.load(model)

    def _close_with(self, model: str) -> None:
        self._session.settings.prepare(model, self._info.chosen.get(model, {}))
        self.close()

    def _handler_for(self, action: str) -> Callable[[], None] | None:
        if action == "ctrl+o":
            return partial(browse, self, self._info, Path())
        if action == "ctrl+n":
            return partial(add_server, self)
        if action == "escape" and len(self._views) > 1:
            return self._back
        if not (item := self.list.item):
            return None
        if action.startswith("quant "):
            return partial(self._actions.set_quant, item, action.split()[1])
        row_actions = {
            "enter": self._actions.choose,
            "tab": self._actions.next_quant,
            "ctrl+t": self._actions.next_context,
            "ctrl+r": self._actions.toggle_draft,
            "ctrl+d": self._actions.remove,
        }
        return partial(row_actions[action], item) if action in row_actions else None

    def _warn(self, problem: str) -> None:
        self._problem = problem
        self._status.redraw()

    def _clear_pending(self) -> None:
        self._problem = ""
        self._actions.awaited = None

    def _back(self) -> None:
        self._views.pop()
        self._show_view()

    def _show_view(self) -> None:
        view = self._views[-1]
        self.field.value, self.field.placeholder = view.query, view.placeholder
        self.field.cursor_position = len(view.query)
        self.query_one("#box").border_title = Content(one_line(view.title))
        self.list.fill(view.find(view.query), view.start, in_place=False)
        self._has_moved = bool(view.query)
        self._redraw()

    def _refill(self, *, in_place: bool = True) -> None:
        """An answer that arrives never moves the user off the row that they went to."""
        view, item = self._views[-1], self.list.item
        items = view.find(view.query)
        wanted: Sequence[str | None] = ()
        if item and self._has_moved:
            wanted = [item.name]
        elif not view.query:
            wanted = view.start
        self.list.fill(items, wanted, in_place=in_place and (self._has_moved or not view.query))
        self._redraw()

    def _on_move(self) -> None:
        self._has_moved = True
        self._clear_pending()
        self._redraw()

    def _redraw(self) -> None:
        for canvas in (self.list, self._details, self._status, self.hints):
            canvas.redraw()

    def _on_answer(self) -> None:
        """Answers that come close together share one refill."""
        if not self._refill_is_due:
            self._refill_is_due = True
            asyncio.get_running_loop().call_later(_GATHER_S, self.call_later, self._show_answers)

    def _show_answers(self) -> None:
        self._refill_is_due = False
        if self._actions.awaited:
            self._has_moved = True
        self._refill()
        if self.app.screen is self:
            self._actions.resume_awaited()

    def _status_row(self, width: int) -> Row:
        text, style = (self._problem, "warn") if self._problem else (self._views[-1].status, "muted italic")
        return clipped([Span("  "), Span(one_line(text, 400), style)], width)

    def _hint_row(self, width: int) -> Row:
        hints = self._actions.hints(self.list.item) if self.list.item else []
        hints.append(("esc", "back" if len(self._views) > 1 else "close", "escape"))
        return hint_row([*hints, ("^o", "browse", "ctrl+o"), ("^n", "add a server", "ctrl+n")], width)
