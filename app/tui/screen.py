"""The chat screen. It joins the session to the widgets, and hands keys and clicks to commands."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from textual import events
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.screen import Screen
from textual.timer import Timer

from chatui.app.attachments.paths import dropped_mentions
from chatui.app.logs import explain
from chatui.app.session.session import Session
from chatui.app.store.database import StoreError
from chatui.app.store.records import SampledToken
from chatui.app.tui import bars
from chatui.app.tui.chatlog.candidates import CandidateList
from chatui.app.tui.chatlog.view import ChatLog
from chatui.app.tui.commands.arguments import model_names, setting_words
from chatui.app.tui.commands.chats import ChatCommands
from chatui.app.tui.commands.code import CodeCommands
from chatui.app.tui.commands.composer import ComposerCommands
from chatui.app.tui.commands.general import AppCommands
from chatui.app.tui.commands.group import CommandGroup, Unavailable
from chatui.app.tui.commands.inspector import InspectorCommands
from chatui.app.tui.commands.messages import MessageCommands
from chatui.app.tui.commands.models import ModelCommands
from chatui.app.tui.commands.navigation import NavigationCommands
from chatui.app.tui.commands.server import ServerCommands
from chatui.app.tui.commands.sweep import SweepCommands
from chatui.app.tui.commands.tools import ToolCommands
from chatui.app.tui.composer.completion import Completions
from chatui.app.tui.composer.draft import DraftSync
from chatui.app.tui.composer.view import Composer
from chatui.app.tui.focus import PANEL_FITS_FROM, Focus
from chatui.app.tui.pacing import Pacer
from chatui.app.tui.picker import DownloadBar, OpenPicker, open_picker
from chatui.app.tui.settings_panel.view import SettingsPanel
from chatui.app.tui.sweep.arguments import completions
from chatui.app.tui.sweep.view import SweepView
from chatui.app.tui.terminal.mouse import Mouse
from chatui.app.tui.toolkit import editor
from chatui.app.tui.toolkit.keymap import Keymap
from chatui.app.tui.toolkit.line import Line
from chatui.app.tui.toolkit.rows import BLANK, Row, Span

_PANEL_BESIDE_FROM = 72
_FULL_SYNC_EVERY_S = 0.5
_RETRY_SAVING_S = 3.0
_TITLE_AFTER_S = 1.0


class ChatScreen(Screen[None], inherit_bindings=False):
    def __init__(self, session: Session, keymap: Keymap) -> None:
        super().__init__()
        self._session = session
        self._keymap = keymap
        self.mouse = Mouse(self.app)
        self.composer = Composer(session.draft, session.store.recent_prompts)
        self._chat_log = ChatLog(session, keymap, self._copy_selection)
        self._sweep_view = SweepView(session, self._chat_log.unfolded)
        arguments = {"sweep": completions, "model": model_names, "set": setting_words}
        self._completions = Completions(
            self.composer,
            keymap.commands.values(),
            {name: partial(find, session=session) for name, find in arguments.items()},
        )
        self._candidates = CandidateList()
        self._panel = SettingsPanel(session, self._token_in_view)
        self._downloads = DownloadBar(session.notes, self.sync)
        self._activity = bars.ActivityBar(session, keymap, self._reminder)
        self._title_bar = Line(partial(bars.title, session), id="title")
        self._status_bar = Line(lambda width: bars.status(session, self._chat_log.branch, width), id="status")
        self._footer = Line(lambda width: bars.footer(keymap, self._footer_state(), width), id="keys")
        self._focus = Focus(
            self, session, self._chat_log, self._sweep_view, self.composer, self._candidates, self._panel
        )
        self._draft = DraftSync(session, self.composer, self._activity.show_costs, self._save_draft)
        self.open_picker: OpenPicker = partial(open_picker, session, self._downloads)
        self._groups = self._command_groups()
        self._handlers = {name: run for group in self._groups for name, run in group.handlers().items()}
        self._idle_timer: Timer | None = None
        self._retry_timer: Timer | None = None
        self._is_polling = False
        self.only_typed = False
        """Whether nothing but a field's text has changed since the last sync."""

    def _command_groups(self) -> list[CommandGroup]:
        session, keymap, log, focus = self._session, self._keymap, self._chat_log, self._focus
        open_dialog, flash, copy = self.app.push_screen, self._activity.flash, self._activity.copy
        return [
            ChatCommands(session=session, focus=focus, open_dialog=open_dialog, flash=flash),
            ModelCommands(
                session=session, focus=focus, open_dialog=open_dialog, open_picker=self.open_picker, flash=flash
            ),
            MessageCommands(
                session=session,
                keymap=keymap,
                log=log,
                focus=focus,
                open_dialog=open_dialog,
                open_picker=self.open_picker,
                flash=flash,
                copy=copy,
            ),
            CodeCommands(log=log, open_dialog=open_dialog, flash=flash, copy=copy),
            SweepCommands(session=session, keymap=keymap, log=log, focus=focus, flash=flash),
            ToolCommands(session=session, open_dialog=open_dialog),
            ServerCommands(session=session, open_dialog=open_dialog, flash=flash, copy=copy, wake=self._wake),
            InspectorCommands(
                session=session, log=log, candidates=self._candidates, focus=focus, open_dialog=open_dialog, copy=copy
            ),
            ComposerCommands(
                session=session,
                keymap=keymap,
                composer=self.composer,
                completions=self._completions,
                draft=self._draft,
                focus=focus,
                open_dialog=open_dialog,
                run_command=self.run_command,
                guard=self.guard,
                flash=flash,
            ),
            NavigationCommands(log=log, sweep_view=self._sweep_view, focus=focus, session=session),
            AppCommands(
                app=self.app,
                session=session,
                keymap=keymap,
                composer=self.composer,
                focus=focus,
                activity=self._activity,
                mouse=self.mouse,
                idle_commands=self._idle_commands,
                run_command=self.run_command,
            ),
        ]

    def _idle_commands(self) -> set[str]:
        return {name for group in self._groups for name in group.with_nothing_to_do()}

    def compose(self) -> ComposeResult:
        self._candidates.display = False
        self._panel.display = self.app.size.width >= PANEL_FITS_FROM
        frame = Vertical(self.composer, self._candidates, id="frame")
        below = Vertical(Vertical(self._completions, self._downloads, self._activity, frame, id="column"), id="below")
        main = Vertical(self._title_bar, self._chat_log, self._sweep_view, below, id="main")
        yield Horizontal(main, self._panel, id="body")
        yield self._status_bar
        yield self._footer

    def on_mount(self) -> None:
        self.set_focus(self.composer)

    def on_resize(self, event: events.Resize) -> None:
        self.set_class(event.size.width < _PANEL_BESIDE_FROM, "narrow")
        self.composer.refresh(layout=True)  # Its height follows the screen's.

    def on_descendant_focus(self) -> None:
        self.sync()

    def on_screen_resume(self) -> None:
        """A dialog can close without a key, as the picker does when the Hub answers, and leave a load running."""
        self.sync()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Wraps every user action: an error becomes a note in the log, and the widgets are synced afterwards."""
        try:
            yield
        except Unavailable as reason:
            self._activity.flash(str(reason))
        except Exception as error:
            self._session.notes.fail(explain(error))
            self._chat_log.follow()
        self.sync()

    def run_command(self, line: str) -> None:
        """`line` is a command's name, then its argument if it has one. An empty line does nothing."""
        name, _, argument = line.partition(" ")
        if name:
            self._handlers[name](argument)

    def take_action(self, action: str) -> None:
        if action.startswith("choose "):
            self._completions.index = int(action.split()[1])
            self._completions.accept()
        else:
            self.run_command(action)

    async def take_key(self, event: events.Key) -> None:
        key = event.key
        if event.is_printable and event.character and event.character != " ":
            key = event.character  # Keys are bound as "?", which Textual names "question_mark".
        if self.focused is None:
            self._focus.to_chat()
        if self._focus.on_panel and (action := self._panel.take_key(event.key)) is not None:
            self.run_command(action)
            return
        if self._focus.on_composer and self._completions.take_key(key):
            return
        command = self._keymap.find(key, self._focus.scopes(key))
        is_for_sweep = command and self._keymap.commands[command].scope == "sweep"
        if self._focus.on_composer and not is_for_sweep and self.composer.recall(key):
            return
        if command:
            self._completions.close()
            self.run_command(command)
        elif self._focus.on_composer or (event.is_printable and not self._focus.is_inspecting):
            self.set_focus(self.composer)
            await editor.press(self.composer, event)
            self._completions.offer()
            self.only_typed = True

    def take_paste(self, text: str) -> None:
        self._focus.to_composer()
        self._completions.close()
        before = self.composer.before_cursor
        takes_a_path = self.composer.text.startswith("/") or before.endswith(("@", '"', "`"))
        if not takes_a_path and (mentions := dropped_mentions(text)):
            text = f" {mentions}" if before[-1:].strip() else mentions
        self.composer.take_paste(text)

    def sync(self) -> None:
        """Bring every widget up to date with the session. Each repaints only what differs."""
        self._focus.sync()
        self._draft.sync()
        self._activity.tell_news()
        if not self.only_typed:  # No pane shows that text, and drawing them would delay the key.
            for pane in (self._chat_log, self._sweep_view, self._panel, self._candidates):
                pane.redraw()
        self.only_typed = False
        for bar in (self._title_bar, self._activity, self._status_bar, self._footer):
            bar.redraw()
        if self._session.busy and not self._is_polling:
            self._is_polling = True
            self.run_worker(self._poll_session())
        if self._session.store.backlog and not self._retry_timer:
            self._retry_timer = self.set_timer(_RETRY_SAVING_S, self._retry_saving)

    def _copy_selection(self, text: str) -> None:
        self._activity.copy(text, "the selection")

    def _wake(self) -> None:
        """Any thread may call it."""
        self.post_message(events.Callback(self.sync))

    def _save_draft(self) -> None:
        with self.guard():
            self._session.keep_draft()
            self.only_typed = not self._session.save_warning

    def _retry_saving(self) -> None:
        self._retry_timer = None
        with self.guard():
            self._session.store.backlog.flush()

    async def _poll_session(self) -> None:
        """Runs only during a load or a reply, so an idle app has no timer at all."""
        session, pacer, synced_at = self._session, Pacer(), 0.0
        if self._idle_timer:
            self._idle_timer.stop()
        while session.busy:
            reply = session.reply
            await asyncio.sleep(pacer.pause(eager=bool(reply and not (reply.tokens or reply.job.is_waiting))))
            before = self._under_way()
            try:
                session.tick()
            except Exception as error:
                session.notes.fail(explain(error))
                session.stop_all()
            if before != self._under_way() or time.monotonic() - synced_at > _FULL_SYNC_EVERY_S:
                synced_at = time.monotonic()
                self.sync()
            else:
                for pane in (self._chat_log, self._sweep_view, self._activity):
                    pane.redraw()
        self._is_polling = False
        if session.untitled_chat():
            self.set_timer(_TITLE_AFTER_S, self._write_a_title)
        if minutes := session.settings["idle_minutes"]:
            self._idle_timer = self.set_timer(60 * minutes, self._unload_if_idle)

    def _under_way(self) -> object:
        """When this changes, more than the replies' text needs drawing."""
        session = self._session
        replies = session.conversation.replies
        asking = replies.round and replies.round.asking
        jobs = session.slot.load, session.importing, session.titles.writing, tuple(replies.running)
        return jobs, asking, len(session.notes), dict(session.background.states)

    def _write_a_title(self) -> None:
        with self.guard():
            self._session.write_a_title()

    def _unload_if_idle(self) -> None:
        if not self._session.busy:
            self._session.slot.unload()
            self.sync()

    def _footer_state(self) -> str:
        sweep = self._session.sweep
        if self._focus.on_panel:
            return "sweep panel" if sweep else "panel"
        if self._focus.on_log:
            return "inspector" if self._focus.is_inspecting else "sweep log" if sweep else "log"
        if sweep:
            return "busy sweep" if self._session.can_stop else "sweep"
        if self._session.reply and self._session.reply.is_thinking:
            return "thinking"
        return "busy" if self._session.can_stop else "idle"

    def _reminder(self) -> Row:
        if self.mouse.is_released:
            return (Span(f"mouse released for selecting text · {self._keymap.label('mouse')} takes it back", "warn"),)
        if self._session.slot.awaits_reload:
            return (Span("the model reloads when the reply ends", "muted"),)
        if self._sweep_view.display and self._session.draft.strip() and not self._session.draft.startswith("/"):
            return (Span("sending keeps the reply in focus", "muted"),)
        if self._chat_log.display and self._chat_log.viewport.top and self._session.reply:
            return (Span("↓ the reply goes on below", "accent", "bottom"),)
        return BLANK

    def _token_in_view(self) -> SampledToken | None:
        """The inspected token, or else the last token of the selected or the latest message."""
        log = self._chat_log
        if log.inspection:
            return log.inspection.token
        message = log.selected or (log.branch[-1] if log.branch else None)
        with suppress(StoreError):
            if message and message.generation and (tokens := self._session.conversation.tokens(message)):
                return tokens[-1]
        return None
