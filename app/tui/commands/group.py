"""How commands are declared: as methods of a group, whose fields are all that those commands can reach."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from chatui.app.tui.toolkit.keymap import Command, Scope

Handler = Callable[[str], None]
"""Runs a command with its argument, which may be empty."""
_Method = Callable[[Any, str], None]


class Unavailable(Exception):
    """The command has nothing to act on just now. The text is shown briefly, and not as an error."""


@dataclass(frozen=True)
class _Declared:
    command: Command
    method: _Method


def command(
    name: str, title: str = "", keys: str = "", *, scope: Scope = "chat", argument: str = ""
) -> Callable[[_Method], _Declared]:
    """Declares a method of a `CommandGroup` as a command. One without a title is only for clicks."""
    return partial(_Declared, Command(name=name, title=title, keys=keys, scope=scope, argument=argument))


class CommandGroup:
    heading: ClassVar[str]
    """The palette and the help list the group's commands under this."""

    @classmethod
    def commands(cls) -> list[Command]:
        return [declared.command._replace(group=cls.heading) for declared in cls._declared()]

    def handlers(self) -> dict[str, Handler]:
        return {declared.command.name: partial(declared.method, self) for declared in self._declared()}

    def with_nothing_to_do(self) -> Iterable[str]:
        """The commands that menus leave out just now."""
        return ()

    @classmethod
    def _declared(cls) -> list[_Declared]:
        return [member for member in vars(cls).values() if isinstance(member, _Declared)]
