"""Which part of the chat screen takes the keys: the composer, the log, the token inspector or the settings panel."""

from textual.screen import Screen
from textual.widget import Widget

from chatui.app.session.session import Session
from chatui.app.store.records import ChatMessage
from chatui.app.tui.chatlog.candidates import CandidateList
from chatui.app.tui.chatlog.tokens import Inspection
from chatui.app.tui.chatlog.view import ChatLog
from chatui.app.tui.composer.view import Composer
from chatui.app.tui.toolkit.keymap import Scope, is_for_typing

PANEL_FITS_FROM = 124


class Focus:
    def __init__(
        self,
        screen: Screen[None],
        session: Session,
        log: ChatLog,
        sweep_view: Widget,
        composer: Composer,
        candidates: CandidateList,
        panel: Widget,
    ) -> None:
        self._screen = screen
        self._session = session
        self._log = log
        self._sweep_view = sweep_view
        self._composer = composer
        self._candidates = candidates
        self._panel = panel
        self._chat = session.chat

    @property
    def on_composer(self) -> bool:
        return self._screen.focused is self._composer

    @property
    def on_log(self) -> bool:
        return self._screen.focused is self._log

    @property
    def on_panel(self) -> bool:
        return self._screen.focused is self._panel

    @property
    def is_inspecting(self) -> bool:
        return self._log.inspection is not None

    @property
    def is_panel_shown(self) -> bool:
        return self._panel.display

    def scopes(self, key: str) -> list[Scope]:
        """Where the key's command is looked up, in this order. A draft takes its keys back from a sweep."""
        is_typed = self.on_composer and bool(self._composer.text) and is_for_typing(key)
        sweep: list[Scope] = ["sweep"] if self._session.sweep and not is_typed else []
        if self.on_log:
            return ["inspector" if self.is_inspecting else "log", "chat", *sweep]
        return [*sweep, "composer", "chat"] if self.on_composer else [*sweep, "chat"]

    def to_composer(self) -> None:
        self.close_inspector()
        self._screen.set_focus(self._composer)

    def to_log(self) -> None:
        self._show_sweep(False)
        self._screen.set_focus(self._log)

    def to_chat(self) -> None:
        """The inspector if it is open, or else the composer."""
        if self.is_inspecting:
            self.to_log()
        else:
            self._screen.set_focus(self._composer)

    def to_end(self) -> None:
        """The composer, with the log following the end of the chat."""
        self.to_composer()
        self._log.follow()

    def to_message(self, message: ChatMessage) -> None:
        self.close_inspector()
        self.to_log()
        self._log.select(message)

    def to_match(self, message: ChatMessage, words: str) -> None:
        """Select a search result, which may be in a chat that was only just opened."""
        self.sync()
        self.to_message(message)
        self._log.jump_to(message, words)

    def scroll_to_end(self) -> None:
        self._log.follow()

    def open_inspector(self, inspection: Inspection) -> None:
        self._show_inspection(inspection)

    def close_inspector(self) -> None:
        if inspection := self._log.inspection:
            self._show_inspection(None)
            if inspection.message in self._log.branch[-1:]:
                self._log.follow()

    def toggle_panel(self) -> None:
        if self.on_panel:
            self._panel.display = False
            self.to_chat()
        else:
            self._panel.display = True
            self._screen.set_focus(self._panel)

    def leave_panel(self) -> None:
        self._panel.display = self._screen.size.width >= PANEL_FITS_FROM
        self.to_chat()

    def sync(self) -> None:
        """Drop a selection or an inspection whose message is no longer in view, and show a sweep or the log."""
        log = self._log
        if self._session.chat is not self._chat:
            self._chat = self._session.chat
            self.to_end()
        if log.inspection and log.inspection.message not in log.branch:
            self.close_inspector()
        self._show_sweep(bool(self._session.sweep) and not (self.on_log or self.is_inspecting))
        if self.on_composer or self._sweep_view.display:
            log.selected = None
        elif self.on_log and log.selected not in log.branch:
            log.selected = log.last_in_view()

    def _show_sweep(self, is_shown: bool) -> None:
        if is_shown != self._sweep_view.display:
            self._sweep_view.display, self._log.display = is_shown, not is_shown

    def _show_inspection(self, inspection: Inspection | None) -> None:
        self._log.inspection = self._candidates.inspection = inspection
        self._log.selected = inspection.message if inspection else None
        self._candidates.display = inspection is not None
        self._composer.display = inspection is None
        self.to_chat()
        self._log.reveal_cursor()
