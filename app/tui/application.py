"""The Textual app: themes, and the dispatch of each key, paste and click to the screen in front."""

import asyncio
import gc
import importlib
import os
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

from textual import events
from textual.app import App
from textual.filter import LineFilter
from textual.screen import Screen
from textual.widget import AwaitMount

from chatui.app.config import Config
from chatui.app.session.session import Session
from chatui.app.tui.commands.table import COMMANDS
from chatui.app.tui.screen import ChatScreen
from chatui.app.tui.terminal.input import InputFailed, TerminalDriver
from chatui.app.tui.toolkit.canvas import ActionClicked
from chatui.app.tui.toolkit.dialog import Dialog
from chatui.app.tui.toolkit.editor import as_written
from chatui.app.tui.toolkit.keymap import Keymap
from chatui.app.tui.toolkit.safe_filter import SafeFilter
from chatui.app.tui.toolkit.themes import COLOURLESS, DARK, LIGHT
from chatui.engines.core.errors import ChatuiError, summary

_SAFE_FILTER = SafeFilter()


class ChatApp(App[None], inherit_bindings=False):
    CSS = files("chatui.assets").joinpath("chatui.tcss").read_text(encoding="utf-8")
    TITLE = "chatui"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = None
    ALLOW_SELECT = False

    def __init__(self, session: Session, config: Config, model: str | None) -> None:
        """With no `model`, the app opens with the picker."""
        if not os.environ.get("NO_COLOR"):
            os.environ.pop("NO_COLOR", None)  # An empty one does not count, but Textual would obey it.
        # Otherwise Textual turns the terminal's own colours into greys, black on black.
        super().__init__(driver_class=TerminalDriver, ansi_color=True if "NO_COLOR" in os.environ else None)
        self.session = session
        self.keymap = Keymap(COMMANDS, config.tables.get("keys", {}))
        self.failure: Exception | None = None
        self.signal_handlers: dict[int, Callable[[], None]] = {}
        self._first_model = model
        self.animation_level = "none"
        self.register_theme(DARK)
        self.register_theme(LIGHT)
        theme = session.store.preferences.theme or config.values.get("theme", DARK.name)
        if theme not in self.available_themes:
            session.notes.fail(f"There is no theme {theme!r}. /theme lists them.")
            theme = DARK.name
        self.theme = COLOURLESS if self.no_color else theme

    def get_default_screen(self) -> Screen[None]:
        self.chat_screen = ChatScreen(self.session, self.keymap)
        return self.chat_screen

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), _SAFE_FILTER]

    def copy_to_clipboard(self, text: str) -> None:
        super().copy_to_clipboard(as_written(text))  # An editor's own cut key comes straight here.

    def on_not_utf8(self) -> None:
        with self.chat_screen.guard():
            self.session.notes.fail("The terminal sent bytes that are not UTF-8; they show as �. Set it to UTF-8.")

    def on_mount(self) -> None:
        for number, handler in self.signal_handlers.items():
            asyncio.get_running_loop().add_signal_handler(number, handler)
        self.app_resume_signal.subscribe(self, self._resumed)
        self.call_after_refresh(self._begin)

    def _resumed(self, _: object) -> None:
        self.chat_screen.mouse.apply()
        self.screen.refresh(layout=True)

    def _begin(self) -> None:
        importlib.import_module("chatui.app.tui.toolkit.markdown.stream")  # Now, so that no message waits for it.
        if not self.is_headless:
            gc.freeze()  # Collections need not walk the widgets, which last as long as the app.
        with self.chat_screen.guard():
            if self._first_model:
                self.session.use_model(self._first_model)
            else:  # The picker covers the notes, which may say why it is there.
                warning = "\n".join(note.text for note in self.session.shown_notes)
                self.chat_screen.open_picker(self.session.use_model, warning=warning)

    async def on_event(self, event: events.Event) -> None:
        if not isinstance(event, events.Key | events.Paste) or event.is_forwarded:
            await super().on_event(event)
            return
        self.app_focus = True
        screen = await self._front_screen()
        with self.chat_screen.guard():
            if isinstance(event, events.Paste):
                screen.take_paste(event.text)
            elif command := self.keymap.find(event.key, ["app"]):
                self.chat_screen.run_command(command)
            else:
                await screen.take_key(event)
            is_text = isinstance(event, events.Paste) or event.is_printable
            if is_text and screen is self.screen and isinstance(screen, Dialog) and screen.field is not None:
                self.chat_screen.only_typed = True

    async def on_action_clicked(self, event: ActionClicked) -> None:
        screen = await self._front_screen()
        if screen is event.screen:  # The first half of a double click may have closed or covered it.
            with self.chat_screen.guard():
                screen.take_action(event.action)

    async def _front_screen(self) -> ChatScreen | Dialog:
        screen: Screen[Any] = self.screen
        if not screen.is_mounted:  # Keys that were typed ahead belong to the dialog that is opening.
            await AwaitMount(screen, [screen])
        return screen if isinstance(screen, Dialog) else self.chat_screen

    def on_input_failed(self, event: InputFailed) -> None:
        self.failure = ChatuiError(f"The terminal can no longer be read ({summary(event.error)}). Start chatui again.")
        self.exit()

    # These two override private API, pinned by test_textual_internals.py. Textual has no public hook for a crash, and
    # would print a traceback with local variables, which hold the chat's text.

    def _handle_exception(self, error: Exception) -> None:
        self.failure = self.failure or error
        super()._handle_exception(error)

    def _print_error_renderables(self) -> None:
        """A traceback belongs in the log file; `launch` raises `failure` for that."""
