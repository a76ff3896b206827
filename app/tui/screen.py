"""The chat screen. It joins the session to the widgets, and hands keys and clicks to commands."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from textual import events
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.screen import Screen
from textual.timer import Timer
from textual.widget import Widget

from chatui.app.safe_text import one_line
from chatui.app.session.session import Session
from chatui.app.store.database import StoreError
from chatui.app.store.records import ChatMessage, DrawnToken
from chatui.app.tui import bars
from chatui.app.tui.chatlog.candidates import Alternatives
from chatui.app.tui.chatlog.tokens import Inspection
from chatui.app.tui.chatlog.view import ChatLog
from chatui.app.tui.composer.completion import Completions
from chatui.app.tui.composer.draft import attachment_costs
from chatui.app.tui.composer.view import Composer
from chatui.app.tui.pacing import Pacer
from chatui.app.tui.picker import DownloadBar
from chatui.app.tui.settings_panel.view import SettingsPanel
from chatui.app.tui.terminal import clipboard
from chatui.app.tui.terminal.mouse import Mouse
from chatui.app.tui.toolkit import editor
from chatui.app.tui.toolkit.command import Scope, Unavailable
from chatui.app.tui.toolkit.keymap import Keymap
from chatui.app.tui.toolkit.line import Line
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, spread
from chatui.engines.worker import explain

PANEL_FITS_FROM = 124
_PANEL_BESIDE_FROM = 72
_FLASH_S = 4.0
_DRAFT_RESTS_S = 0.4
_FIGURES_EVERY_S = 0.5
_RETRY_SAVING_S = 3.0


class ChatScreen(Screen[None], inherit_bindings=False):
    def __init__(self, session: Session, keymap: Keymap) -> None:
        super().__init__()
        self.session = session
        self.keymap = keymap
        self.mouse = Mouse(self.app)
        self.chat_log = ChatLog(session, keymap)
        self.composer = Composer(session.draft, session.store.recent_prompts)
        self.completions = Completions(self.composer, keymap.commands.values())
        self.alternatives = Alternatives()
        self.panel = SettingsPanel(session, self._token_in_view)
        self.downloads = DownloadBar(session, self.sync)
        self.flashed = ""
        self._activity = Line(self._activity_row, id="activity")
        self._title = Line(lambda width: bars.title(session, width), id="title")
        self._status = Line(lambda width: bars.status(session, self.chat_log.branch, width), id="status")
        self._keys = Line(lambda width: bars.keys(keymap, self._state(), width), id="keys")
        self._frame = Vertical(self.composer, self.alternatives, id="frame")
        self._chat = session.chat
        self._draft = session.draft
        self._costs: Row = BLANK
        self._costed: object = None
        self._counting: asyncio.Task[None] | None = None
        self._flash_timer: Timer | None = None
        self._draft_timer: Timer | None = None
        self._idle_timer: Timer | None = None
        self._retry_timer: Timer | None = None
        self._following = False

    def compose(self) -> ComposeResult:
        self.alternatives.display = False
        self.panel.display = self.app.size.width >= PANEL_FITS_FROM
        below = Vertical(
            Vertical(self.completions, self.downloads, self._activity, self._frame, id="column"), id="below"
        )
        yield Horizontal(Vertical(self._title, self.chat_log, below, id="main"), self.panel, id="body")
        yield self._status
        yield self._keys

    def on_mount(self) -> None:
        self.set_focus(self.composer)

    def on_resize(self, event: events.Resize) -> None:
        self.set_class(event.size.width < _PANEL_BESIDE_FROM, "narrow")
        self.composer.refresh(layout=True)  # Its height follows the screen's.

    @property
    def main_widget(self) -> Widget:
        return self.chat_log if self.chat_log.inspection else self.composer

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Whatever the user does happens in here: a fault becomes a note, and the screen then catches up."""
        try:
            yield
        except Unavailable as reason:
            self.flash(str(reason))
        except Exception as error:
            self.session.notes.fail(explain(error))
            self.chat_log.follow()
        self.sync()

    def run(self, action: str) -> None:
        name, _, argument = action.partition(" ")
        if name:
            self.keymap.commands[name].run(self, argument)

    def take_action(self, action: str) -> None:
        if action.startswith("choose "):
            self.completions.index = int(action.split()[1])
            self.completions.accept()
        else:
            self.run(action)

    async def take_key(self, event: events.Key) -> None:
        key = event.character if event.is_printable and event.character not in (None, " ") else event.key
        assert key
        if self.focused is None:
            self.set_focus(self.main_widget)
        if self.focused is self.panel and (action := self.panel.take_key(event.key)) is not None:
            self.run(action)
        elif self.focused is self.composer and (self.completions.take_key(key) or self.composer.recall(key)):
            pass
        elif command := self.keymap.find(key, self._scopes()):
            self.completions.close()
            self.run(command)
        elif self.focused is self.composer or (event.is_printable and not self.chat_log.inspection):
            self.set_focus(self.composer)
            await editor.press(self.composer, event)
            self.completions.offer()

    def take_paste(self, text: str) -> None:
        self.inspect(None)
        self.set_focus(self.composer)
        self.completions.close()
        editor.paste(self.composer, text)

    def _scopes(self) -> list[Scope]:
        if self.focused is self.chat_log:
            return ["inspector" if self.chat_log.inspection else "log", "chat"]
        return ["composer", "chat"] if self.focused is self.composer else ["chat"]

    def _state(self) -> str:
        if self.focused is self.panel:
            return "panel"
        if self.focused is self.chat_log:
            return self._scopes()[0]
        reply = self.session.reply
        return "thinking" if reply and reply.is_thinking else "busy" if self.session.busy else "idle"

    def write(self) -> None:
        """Go back to the composer and the end of the chat."""
        self.inspect(None)
        self.set_focus(self.composer)
        self.chat_log.follow()

    def select(self, message: ChatMessage) -> None:
        self.inspect(None)
        self.set_focus(self.chat_log)
        self.chat_log.select(message)

    def inspect(self, inspection: Inspection | None) -> None:
        log = self.chat_log
        if inspection is not log.inspection:
            was_at_end = log.inspection is not None and log.inspection.message in log.branch[-1:]
            log.inspection = self.alternatives.inspection = inspection
            log.selected = inspection.message if inspection else None
            self.alternatives.display, self.composer.display = bool(inspection), not inspection
            self.set_focus(self.main_widget)
            log.reveal_cursor()
            if not inspection and was_at_end:
                log.follow()

    def leave_panel(self) -> None:
        self.panel.display = self.size.width >= PANEL_FITS_FROM
        self.set_focus(self.main_widget)

    def set_draft(self, text: str) -> None:
        self.composer.set_text(text)
        self.session.draft = self._draft = text
        self._draft_changed()

    def flash(self, text: str) -> None:
        """Say something in passing."""
        self.flashed = text
        if self._flash_timer:
            self._flash_timer.stop()
        self._flash_timer = self.set_timer(_FLASH_S, lambda: self.flash("")) if text else None
        self._activity.redraw()

    def copy(self, text: str, what: str) -> None:
        if clipboard.copy_with_program(text):
            self.flash(f"Copied {what}.")
        else:
            self.app.copy_to_clipboard(text)
            clipboard.copy_to_tmux(text)
            self.flash(
                f"Sent {what} to the terminal. If it does not paste, {self.keymap.label('mouse')} lets you select."
            )

    def sync(self) -> None:
        """Bring every widget up to date with the session. Each repaints only what differs."""
        session, log = self.session, self.chat_log
        if session.chat is not self._chat:
            self._chat = session.chat
            self.write()
        self._sync_draft()
        if log.inspection and log.inspection.message not in log.branch:
            self.inspect(None)
        if self.focused is self.composer:
            log.selected = None
        elif self.focused is log and log.selected not in log.branch:
            log.selected = log.last_in_view()
        for canvas in (log, self.panel, self.alternatives, self._title, self._activity, self._status, self._keys):
            canvas.redraw()
        if session.busy and not self._following:
            self._following = True
            self.run_worker(self._follow_session())
        if session.store.backlog and not self._retry_timer:
            self._retry_timer = self.set_timer(_RETRY_SAVING_S, self._retry_saving)

    def _retry_saving(self) -> None:
        self._retry_timer = None
        with self.guard():
            self.session.store.backlog.flush()

    async def _follow_session(self) -> None:
        """Runs only while something is going on, so an idle app has no timer at all."""
        session, pacer, synced = self.session, Pacer(), 0.0
        if self._idle_timer:
            self._idle_timer.stop()
        while session.busy:
            await asyncio.sleep(pacer.pause(eager=bool(session.reply and not session.reply.tokens)))
            before = session.reply, session.slot.load
            try:
                session.tick()
            except Exception as error:
                session.notes.fail(explain(error))
                session.stop()
            if before != (session.reply, session.slot.load) or time.monotonic() - synced > _FIGURES_EVERY_S:
                synced = time.monotonic()
                self.sync()
            else:
                self.chat_log.redraw()
                self._activity.redraw()
        self._following = False
        if minutes := session.settings["idle_minutes"]:
            self._idle_timer = self.set_timer(60 * minutes, self._rest)

    def _rest(self) -> None:
        if not self.session.busy:
            self.session.slot.unload()
            self.sync()

    def _sync_draft(self) -> None:
        if self.session.draft != self._draft:
            self.set_draft(self.session.draft)
        elif (draft := self.composer.draft) != self._draft:
            self.session.draft = self._draft = draft
            self._draft_changed()
        if (costed := (self.composer.text, id(self.session.slot.model))) != self._costed:
            self._costed = costed
            if self._counting:
                self._counting.cancel()
            if "@" in self.composer.text:
                self._counting = asyncio.create_task(self._count_costs(self.composer.text))
            else:
                self._costs = BLANK

    def _draft_changed(self) -> None:
        def keep() -> None:
            self._draft_timer = None
            with self.guard():
                self.session.keep_draft()

        self._draft_timer = self._draft_timer or self.set_timer(_DRAFT_RESTS_S, keep)

    async def _count_costs(self, draft: str) -> None:
        await asyncio.sleep(_DRAFT_RESTS_S / 2)
        self._costs = await asyncio.to_thread(attachment_costs, draft, self.session.slot.model)
        self._activity.redraw()

    def _activity_row(self, width: int) -> Row:
        left = (Span(one_line(self.flashed, 400), "accent"),) if self.flashed else self._costs
        right: Row = BLANK
        if self.mouse.is_free:
            right = (Span(f"the mouse is the terminal's · {self.keymap.label('mouse')} takes it back", "warn"),)
        elif self.chat_log.viewport.top and self.session.reply:
            right = (Span("↓ the reply goes on below", "accent", "bottom"),)
        return Span(" "), *spread(left or bars.activity(self.session, width - 2), right, width - 2)

    def _token_in_view(self) -> DrawnToken | None:
        log = self.chat_log
        if log.inspection:
            return log.inspection.token
        with suppress(StoreError):
            for message in [log.selected] if log.selected else log.branch[-1:]:
                if message.generation and (tokens := self.session.store.tokens(self.session.chat, message)):
                    return tokens[-1]
        return None

    def on_descendant_focus(self) -> None:
        self.sync()
