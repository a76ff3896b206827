"""A command, and the decorator that declares one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from chatui.app.tui.screen import ChatScreen

Scope = Literal["app", "chat", "composer", "log", "inspector"]
Handler = Callable[["ChatScreen", str], None]


class Unavailable(Exception):
    """The command has nothing to act on just now. Its text says so in passing."""


@dataclass(frozen=True)
class Command:
    name: str
    title: str
    group: str
    run: Handler
    keys: str = ""
    scope: Scope = "chat"
    argument: str = ""

    @property
    def listed(self) -> bool:
        """Whether it is in the palette and can be typed after a slash."""
        return bool(self.title) and self.scope in ("app", "chat")


class Group(list[Command]):
    def __init__(self, title: str) -> None:
        self._title = title

    def command(
        self, name: str, title: str = "", keys: str = "", *, scope: Scope = "chat", argument: str = ""
    ) -> Callable[[Handler], Handler]:
        """A command without a title is only for clicks."""

        def declare(run: Handler) -> Handler:
            self.append(Command(name, title, self._title, run, keys, scope, argument))
            return run

        return declare
