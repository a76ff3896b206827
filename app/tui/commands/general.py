"""Commands on the app itself."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from textual.app import App

from chatui.app.session.session import Session
from chatui.app.tui.bars import ActivityBar
from chatui.app.tui.commands.group import CommandGroup, command
from chatui.app.tui.commands.sweep import USAGE, SweepCommands
from chatui.app.tui.composer.view import Composer
from chatui.app.tui.focus import Focus
from chatui.app.tui.terminal.mouse import Mouse
from chatui.app.tui.toolkit.choice_list import Choice
from chatui.app.tui.toolkit.keymap import Command, Keymap, is_for_typing, key_label
from chatui.app.tui.toolkit.list_dialog import ListDialog
from chatui.app.tui.toolkit.pager import Pager
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, paragraph, spread
from chatui.engines.core.errors import ChatuiError

_QUIT_HINT = "Press Ctrl+C again to quit."
_UNSAVED_HINT = "Something is not saved. /export or copy it, or quit again to lose it."
_REPLYING_HINT = "Another chat is still replying. Quit again to stop it; its text is kept."
_HELP_NOTE = (
    "^x is Ctrl+X. Letters and arrows act on the selected message: press Tab or click one. "
    "In the composer, ↑ recalls earlier prompts. To change a key, put its command's name under [keys] in config.toml."
)


@dataclass(kw_only=True)
class AppCommands(CommandGroup):
    heading = "The app"
    app: App[None]
    session: Session
    keymap: Keymap
    composer: Composer
    focus: Focus
    activity: ActivityBar
    mouse: Mouse
    run_command: Callable[[str], None]
    idle_commands: Callable[[], set[str]]

    @command("palette", "List the commands", "ctrl+p f6")
    def palette(self, group: str) -> None:
        choices, idle = [], self.idle_commands() | {"palette"}
        for one in self.keymap.commands.values():
            if one.name in idle or group not in ("", one.group):
                continue
            if one.scope == "sweep" and not self.session.sweep:
                continue
            if one.listed or (one.scope == "inspector" and self.focus.is_inspecting):
                keys = [key for key in self.keymap.keys[one.name] if self._works_now(key, one)]
                shortcut = key_label(keys[0]) if keys else ""
                choices.append(Choice(one.name, one.title, f"{one.label}  {shortcut:>5}", one.group))
        self.app.push_screen(ListDialog("Commands", self.run_command, choices, hints=[("enter", "run", "enter")]))

    @command("help", "Show the keys", "f1 ?")
    def help(self, _: str) -> None:
        self.app.push_screen(Pager("Keys", lambda width: _help_rows(self.keymap, width)))

    @command("theme", "Change the colours", argument="[NAME]")
    def theme(self, name: str) -> None:
        if self.app.no_color:
            raise ChatuiError("NO_COLOR is set, so there are no colours to change.")
        if name:
            self._set_theme(name)
            return
        themes = self.app.available_themes
        names = sorted(themes, key=lambda one: (one not in ("dark", "light"), one))
        choices = [Choice(one, one, "dark" if themes[one].dark else "light") for one in names]
        self.app.push_screen(ListDialog("Theme", self._set_theme, choices, start=names.index(self.app.theme)))

    @command("mouse", "Free the mouse for selecting text, or take it back", "f9")
    def toggle_mouse(self, _: str) -> None:
        self.mouse.toggle()

    @command("interrupt", "", "ctrl+c")
    def interrupt(self, _: str) -> None:
        if self.session.can_stop:
            self.session.stop()
        elif selected := self.composer.selected_text:
            self.activity.copy(selected, "the selection")
        elif self.activity.flashed in (_QUIT_HINT, _UNSAVED_HINT, _REPLYING_HINT):
            self._quit()
        else:
            self.activity.flash(_REPLYING_HINT if self.session.background.count("replying") else _QUIT_HINT)

    @command("suspend", "Suspend to the shell; fg comes back", "ctrl+z", scope="app")
    def suspend(self, _: str) -> None:
        self.session.save_now()
        self.app.action_suspend_process()

    @command("quit", "Quit; so does Ctrl+C twice", "ctrl+q", scope="app")
    def quit(self, _: str) -> None:
        self._quit()

    def _works_now(self, key: str, command: Command) -> bool:
        return self.focus.on_log or command.scope == "sweep" or not is_for_typing(key)

    def _set_theme(self, name: str) -> None:
        if name not in self.app.available_themes:
            raise ChatuiError(f"There is no theme {name!r}. /theme lists them.")
        self.app.theme = name
        self.session.store.preferences.theme = name

    def _quit(self) -> None:
        self.session.save_now()
        warning = _REPLYING_HINT if self.session.background.count("replying") else ""
        if self.session.store.backlog.subjects:
            warning = _UNSAVED_HINT
        if warning in ("", self.activity.flashed):
            self.app.exit()
            return
        while len(self.app.screen_stack) > 1:  # A dialog would cover the warning.
            self.app.pop_screen()
        self.focus.scroll_to_end()
        self.activity.flash(warning)


def _help_rows(keymap: Keymap, width: int) -> list[Row]:
    rows = paragraph(_HELP_NOTE, width, "muted")
    for heading, commands in groupby((one for one in keymap.commands.values() if one.title), lambda one: one.group):
        rows += [BLANK, (Span(heading, "bold"),)]
        if heading == SweepCommands.heading:
            rows += paragraph(USAGE, width, "muted")
        for one in commands:
            keys = Span("  ".join(map(key_label, keymap.keys[one.name][:2])).ljust(16), "accent")
            rows.append(spread([keys, Span(one.title)], [Span(one.label, "muted")], width))
    return rows
