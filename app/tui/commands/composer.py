"""Commands of the composer."""

from __future__ import annotations

import difflib
import re
from typing import TYPE_CHECKING

from chatui.app.session.attachments import check_length, prepare
from chatui.app.tui.terminal.editor import edit_externally
from chatui.app.tui.toolkit.command import Group
from chatui.engines.core.errors import ChatuiError

if TYPE_CHECKING:
    from chatui.app.tui.screen import ChatScreen

group = Group("Writing")
_SLASH_COMMAND = re.compile(r"/([A-Za-z-]+)(?: +(.*))?")


@group.command("send", "Send; during a reply or a load, queue", "enter", scope="composer")
def send(screen: ChatScreen, _: str) -> None:
    composer, session = screen.composer, screen.session
    if composer.continue_line() or not (text := composer.text).strip():
        return
    if typed := _SLASH_COMMAND.fullmatch(text):
        _run_typed(screen, typed[1].lower(), (typed[2] or "").strip())
        return
    session.submit(prepare(text))
    screen.set_draft("")
    screen.chat_log.follow()
    if not session.slot.name:
        screen.run("model")


def _run_typed(screen: ChatScreen, name: str, argument: str) -> None:
    listed = [command.name for command in screen.keymap.commands.values() if command.listed]
    if name not in listed:
        nearest = difflib.get_close_matches(name, listed, n=1, cutoff=0)[0]
        raise ChatuiError(f"There is no command /{name}. Did you mean /{nearest}? To send it, put a space before it.")
    typed = screen.composer.text
    screen.set_draft("")
    try:
        screen.run(f"{name} {argument}")
    except ChatuiError:
        screen.set_draft(typed)
        raise


@group.command(
    "new-line", "Start a new line; so does \\ before Enter", "ctrl+j shift+enter alt+enter", scope="composer"
)
def new_line(screen: ChatScreen, _: str) -> None:
    screen.composer.type_text("\n")


@group.command("undo-typing", "Undo typing", "ctrl+underscore", scope="composer")
def undo_typing(screen: ChatScreen, _: str) -> None:
    screen.composer.undo()


@group.command("delete-or-quit", "Delete a character; with no draft, quit", "ctrl+d", scope="composer")
def delete_or_quit(screen: ChatScreen, _: str) -> None:
    if screen.composer.text:
        screen.composer.action_delete_right()
    else:
        screen.run("quit")


@group.command("editor", "Write the draft in $EDITOR", "ctrl+g f4")
def editor(screen: ChatScreen, _: str) -> None:
    screen.session.keep_draft()

    async def edit() -> None:
        with screen.guard():
            text = await edit_externally(screen.app, screen.composer.text)
            check_length(len(text))
            screen.set_draft(text)
            screen.write()

    screen.app.call_later(edit)


@group.command("attach", "Attach a text file; or type @")
def attach(screen: ChatScreen, _: str) -> None:
    screen.write()
    screen.composer.type_text(" @" if screen.composer.before_cursor.strip() else "@")
    screen.completions.offer()
