"""Commands of the composer."""

import difflib
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from chatui.app.session.attachments import Outgoing, check_length, prepare
from chatui.app.session.session import Session
from chatui.app.tui.commands.group import CommandGroup, command
from chatui.app.tui.commands.tools import TYPED_ANSWERS
from chatui.app.tui.composer.completion import ALIASES, Completions
from chatui.app.tui.composer.draft import DraftSync
from chatui.app.tui.composer.view import Composer
from chatui.app.tui.dialogs.sending import check_and_send
from chatui.app.tui.focus import Focus
from chatui.app.tui.terminal.editor import edit_externally
from chatui.app.tui.toolkit.dialog import OpenDialog
from chatui.app.tui.toolkit.keymap import Keymap
from chatui.engines.core.errors import ChatuiError

_SLASH_COMMAND = re.compile(r"/([A-Za-z-]+)(?: +(.*))?")
_SWEEP = re.compile(r"/(sweep)([ :\n].*)", re.DOTALL | re.IGNORECASE)  # A message of several lines may follow it.


@dataclass(kw_only=True)
class ComposerCommands(CommandGroup):
    heading = "Writing"
    session: Session
    keymap: Keymap
    composer: Composer
    completions: Completions
    draft: DraftSync
    focus: Focus
    open_dialog: OpenDialog
    run_command: Callable[[str], None]
    guard: Callable[[], AbstractContextManager[None]]
    flash: Callable[[str], None]

    @command("send", "Send; during a reply or a load, queue", "enter", scope="composer")
    def send(self, _: str) -> None:
        if self.composer.continue_line():
            return
        text, calls = self.composer.text, self.session.conversation.replies.round
        if typed := _SLASH_COMMAND.fullmatch(text) or _SWEEP.fullmatch(text):
            self._run_slash_command(typed[1].lower(), (typed[2] or "").lstrip(" ").rstrip())
        elif calls and calls.asking and text.strip().lower() in TYPED_ANSWERS:
            self._run_slash_command(TYPED_ANSWERS[text.strip().lower()], "")
        elif text.strip():
            check_and_send(self.session, self.open_dialog, prepare(text), self._submit)

    @command("new-line", "Start a new line; so does \\ before Enter", "ctrl+j shift+enter alt+enter", scope="composer")
    def new_line(self, _: str) -> None:
        self.composer.type_text("\n")

    @command("clear-draft", "Clear the draft", "ctrl+u", scope="composer")
    def clear_draft(self, _: str) -> None:
        if self.composer.text:
            self.composer.history.checkpoint()
            self.draft.set("")
            self.composer.history.checkpoint()
            self.flash(f"Cleared. {self.keymap.label('undo-typing')} brings it back.")

    @command("undo-typing", "Undo typing", "ctrl+underscore", scope="composer")
    def undo_typing(self, _: str) -> None:
        self.composer.undo()

    @command("delete-or-quit", "Delete a character; with no draft, quit", "ctrl+d", scope="composer")
    def delete_or_quit(self, _: str) -> None:
        if self.composer.text:
            self.composer.action_delete_right()
        else:
            self.run_command("quit")

    @command("editor", "Write the draft in $EDITOR", "ctrl+g f4")
    def editor(self, _: str) -> None:
        app = self.composer.app

        async def edit() -> None:
            with self.guard():
                text = await edit_externally(app, self.composer.text)
                check_length(len(text))
                self.draft.set(text)
                self.focus.to_end()

        self.session.keep_draft()
        app.call_later(edit)

    @command("attach", "Attach a file or a folder; or type @")
    def attach(self, _: str) -> None:
        self.focus.to_end()
        self.composer.type_text(" @" if self.composer.before_cursor.strip() else "@")
        self.completions.offer()

    def _submit(self, outgoing: Outgoing) -> None:
        self.session.conversation.submit(outgoing)
        self.draft.set("")
        self.focus.to_end()
        if not self.session.slot.name:
            self.run_command("model")

    def _run_slash_command(self, name: str, argument: str) -> None:
        name = ALIASES.get(name, name)
        listed = [command.name for command in self.keymap.commands.values() if command.listed]
        if name not in listed:
            nearest = difflib.get_close_matches(name, listed, n=1, cutoff=0)[0]
            raise ChatuiError(
                f"There is no command /{name}. Did you mean /{nearest}? To send it, put a space before it."
            )
        typed = self.composer.text
        self.draft.set("")
        self.session.notes.clear_errors()
        try:
            self.run_command(f"{name} {argument}")
        except ChatuiError:
            self.draft.set(typed)
            raise
