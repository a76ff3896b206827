"""The list above the composer that completes slash commands, their arguments, and `@path`."""

from collections.abc import Callable, Iterable, Mapping

from chatui.app.attachments.paths import path_completions
from chatui.app.tui.composer.view import Composer
from chatui.app.tui.toolkit.choice_list import Choice, ChoiceList
from chatui.app.tui.toolkit.keymap import Command

_MOST_ROWS = 7
# What other tools call these commands.
ALIASES = {"bye": "quit", "exit": "quit", "load": "model", "compact": "summarize"}


class Completions(ChoiceList[str]):
    def __init__(
        self,
        composer: Composer,
        commands: Iterable[Command],
        arguments: Mapping[str, Callable[[str], list[Choice[str]]]],
    ) -> None:
        super().__init__()
        self._composer = composer
        self._commands = [command for command in commands if command.listed]
        self._arguments = arguments
        self._enter_accepts = True
        self._replaced = 0
        self.display = False

    def offer(self) -> None:
        typed = self._composer.before_cursor
        name, _, argument = typed[1:].partition(" ")
        self._enter_accepts = True
        if typed.startswith("/") and typed == self._composer.text and " " not in typed:
            found = [command for command in self._commands if command.name.startswith(typed[1:].lower())]
            found.sort(key=lambda command: command.name != typed[1:].lower())
            self._replaced = len(typed)
            choices = [Choice(f"/{one.name} ", f"/{one.name} {one.argument}", one.title) for one in found]
            choices = [] if name.lower() in ALIASES else choices
        elif typed.startswith("/") and name in self._arguments and typed == self._composer.text and "@" not in typed:
            self._replaced, choices = len(typed), self._arguments[name](argument)
            self._enter_accepts = name == "sweep"  # A whole name or value may be the start of another.
        else:
            self._replaced, mentions = path_completions(typed)
            choices = [Choice(mention, mention) for mention in mentions]
        self._open(choices)

    def close(self) -> None:
        self._open([])

    def _open(self, choices: list[Choice[str]]) -> None:
        if choices or self.choices:
            self.display = bool(choices)
            self.styles.height = min(len(choices), _MOST_ROWS)
            self.show(choices)

    def accept(self) -> None:
        if choice := self.current:
            row, column = self._composer.cursor_location
            start = (row, column - self._replaced)
            self._composer.replace(choice.value, start, (row, column), maintain_selection_offset=False)
            self.offer()

    def take_key(self, key: str) -> bool:
        """Returns whether the key was handled. After it completes a command, Enter goes on to run it."""
        if not (choice := self.current):
            return False
        if key == "escape":
            self.close()
            return True
        if key not in ("tab", "enter"):
            moved = self.move(key)
            self._enter_accepts |= moved
            return moved
        if key == "enter" and not self._enter_accepts:
            return False
        is_command, is_folder = choice.value.startswith("/"), choice.value.endswith("/")
        was_complete = self._composer.before_cursor.endswith(choice.value.rstrip()) and not is_folder
        self.accept()
        goes_on_to_send = key == "enter" and (is_command or was_complete)
        return not goes_on_to_send
