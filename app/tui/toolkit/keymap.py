"""What a command is called, and which key runs it once the user's `[keys]` table is applied."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from textual.keys import Keys, key_to_character

from chatui.engines.core.errors import ChatuiError

_LABELS = {"escape": "esc", "left": "←", "right": "→", "up": "↑", "down": "↓", "ctrl+underscore": "^_"}
_LABELS |= {"pageup": "pgup", "pagedown": "pgdn"}
_NAMED = {key.value.rpartition("+")[2] for key in Keys}
_MODIFIERS = re.compile(r"^((ctrl|alt|shift|super|meta)\+)+")
_EDITING_KEYS = ("left", "right", "up", "down", "home", "end", "space", "enter", "backspace", "delete")

Scope = Literal["app", "chat", "composer", "log", "inspector", "sweep"]
"""Where a command's keys work: everywhere, on the chat screen, or in one part of it."""


class Command(NamedTuple):
    name: str
    title: str = ""
    group: str = ""
    keys: str = ""
    scope: Scope = "chat"
    argument: str = ""

    @property
    def listed(self) -> bool:
        """Whether it is in the palette and can be typed after a slash."""
        return bool(self.title) and self.scope in ("app", "chat", "sweep")

    @property
    def label(self) -> str:
        return f"/{self.name}" if self.listed else self.name


def is_for_typing(key: str) -> bool:
    """Such a key runs a command of the whole chat only while the log has the focus."""
    return len(key) == 1 or key in _EDITING_KEYS


class Keymap:
    def __init__(self, commands: Iterable[Command], rebound: Mapping[str, object]) -> None:
        self.commands = {command.name: command for command in commands}
        chosen = {self._command_name(name): _parse(name, keys) for name, keys in rebound.items()}
        self.keys: dict[str, list[str]] = {}
        for name, command in self.commands.items():
            rivals = [rival for rival in chosen if _overlap(self.commands[rival].scope, command.scope)]
            taken = {key for rival in rivals for key in chosen[rival]}
            self.keys[name] = chosen.get(name, [key for key in command.keys.split() if key not in taken])
        self._by_key = {(self.commands[name].scope, key): name for name, keys in self.keys.items() for key in keys}

    def find(self, key: str, scopes: Sequence[Scope]) -> str | None:
        log_has_focus = "log" in scopes or "inspector" in scopes
        for scope in scopes:
            if scope in ("app", "chat") and is_for_typing(key) and not log_has_focus:
                continue
            if name := self._by_key.get((scope, key)):
                return name
        return None

    def label(self, name: str, in_log: bool = False) -> str:
        """The shortest way to run the command, as the footer writes it."""
        keys = sorted(self.keys[name], key=lambda key: in_log and not is_for_typing(key))
        return key_label(keys[0]) if keys else f"/{name}"

    def _command_name(self, written: str) -> str:
        name = written.strip().lower().replace("_", "-")
        if name not in self.commands:
            nearest = difflib.get_close_matches(name, self.commands, n=1, cutoff=0)[0]
            raise ChatuiError(f"[keys] in the config file names no command {written!r}. Did you mean {nearest!r}?")
        return name


def key_label(key: str) -> str:
    return _LABELS.get(key) or re.sub(r"^ctrl\+(?=.$)", "^", key)


def _overlap(one: Scope, other: Scope) -> bool:
    return one == other or one in ("app", "chat") or other in ("app", "chat")


def _parse(name: str, written: object) -> list[str]:
    parts = written if isinstance(written, list) else [written]
    keys = [key if len(key) == 1 else key.lower() for part in parts for key in str(part).replace(",", " ").split()]
    for key in keys:
        bare = _MODIFIERS.sub("", key)
        if not (len(bare) == 1 or bare in _NAMED or key_to_character(bare)):
            raise ChatuiError(
                f'[keys] in the config file gives {name} the unknown key {key!r}. Write it like "ctrl+k".'
            )
    return keys
