"""Commands on the app itself."""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING

from chatui.app.tui.toolkit.choice_list import Choice
from chatui.app.tui.toolkit.command import Group
from chatui.app.tui.toolkit.keymap import Keymap, is_for_typing, key_label
from chatui.app.tui.toolkit.list_dialog import ListDialog
from chatui.app.tui.toolkit.pager import Reader
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, paragraph, spread
from chatui.engines.core.errors import ChatuiError

if TYPE_CHECKING:
    from chatui.app.tui.screen import ChatScreen

group = Group("The app")
_QUIT_HINT = "Press Ctrl+C again to quit."
_UNSAVED_HINT = "Something is not saved. /export or copy it, or quit again to lose it."
_HELP_NOTE = (
    "^x is Ctrl+X. Letters and arrows act on the selected message: press Tab or click one. "
    "In the composer, ↑ recalls earlier prompts. To change a key, put its command's name under [keys] in config.toml."
)


@group.command("palette", "List every command", "ctrl+p f6")
def palette(screen: ChatScreen, group_title: str) -> None:
    keymap, in_log = screen.keymap, screen.focused is screen.chat_log
    choices = []
    for command in keymap.commands.values():
        usable = command.listed or (command.title and command.scope == "inspector" and screen.chat_log.inspection)
        if usable and command.name != "palette" and group_title in ("", command.group):
            keys = [key_label(key) for key in keymap.keys[command.name] if in_log or not is_for_typing(key)]
            detail = f"{'/' * command.listed}{command.name}  {''.join(keys[:1]):>5}"
            choices.append(Choice(command.name, command.title, detail, command.group))
    screen.app.push_screen(ListDialog("Commands", screen.run, choices, hints=[("enter", "run", "enter")]))


@group.command("help", "Show the keys", "f1 ?")
def show_help(screen: ChatScreen, _: str) -> None:
    screen.app.push_screen(Reader("Keys", lambda width: _help_rows(screen.keymap, width)))


def _help_rows(keymap: Keymap, width: int) -> list[Row]:
    rows = paragraph(_HELP_NOTE, width, "muted")
    for title, commands in groupby((one for one in keymap.commands.values() if one.title), lambda one: one.group):
        rows += [BLANK, (Span(title, "bold"),)]
        for command in commands:
            keys = Span("  ".join(map(key_label, keymap.keys[command.name][:2])).ljust(16), "accent")
            rows.append(
                spread([keys, Span(command.title)], [Span("/" * command.listed + command.name, "muted")], width)
            )
    return rows


@group.command("theme", "Change the colours", argument="[NAME]")
def theme(screen: ChatScreen, name: str) -> None:
    app = screen.app
    names = sorted(app.available_themes, key=lambda one: (one not in ("dark", "light"), one))
    if app.no_color:
        raise ChatuiError("NO_COLOR is set, so there are no colours to change.")
    if not name:
        choices = [Choice(one, one, "dark" if app.available_themes[one].dark else "light") for one in names]
        app.push_screen(ListDialog("Theme", lambda one: theme(screen, one), choices, start=names.index(app.theme)))
    elif name in names:
        app.theme = name
        screen.session.store.memory.theme = name
    else:
        raise ChatuiError(f"There is no theme {name!r}. /theme lists them.")


@group.command("mouse", "Free the mouse for selecting text, or take it back", "f9")
def mouse(screen: ChatScreen, _: str) -> None:
    screen.mouse.toggle()


@group.command("interrupt", "", "ctrl+c")
def interrupt(screen: ChatScreen, _: str) -> None:
    if screen.session.busy:
        screen.session.stop()
    elif selected := screen.composer.selected_text:
        screen.copy(selected, "the selection")
    elif screen.flashed in (_QUIT_HINT, _UNSAVED_HINT):
        quit_app(screen, "")
    else:
        screen.flash(_QUIT_HINT)


@group.command("suspend", "Suspend to the shell; fg comes back", "ctrl+z", scope="app")
def suspend(screen: ChatScreen, _: str) -> None:
    screen.session.save_now()
    screen.app.action_suspend_process()


@group.command("quit", "Quit; so does Ctrl+C twice", "ctrl+q", scope="app")
def quit_app(screen: ChatScreen, _: str) -> None:
    screen.session.save_now()
    if screen.session.store.backlog.subjects and screen.flashed != _UNSAVED_HINT:
        while screen.app.screen is not screen:  # A dialog would cover the warning.
            screen.app.pop_screen()
        screen.chat_log.follow()
        screen.flash(_UNSAVED_HINT)
    else:
        screen.app.exit()
