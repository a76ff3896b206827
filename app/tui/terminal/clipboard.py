"""The system's clipboard program."""

import os
import shutil
import subprocess

# Each with the environment variable that must be set for it to work.
_PROGRAMS = (
    ("", ("pbcopy",)),
    ("WAYLAND_DISPLAY", ("wl-copy",)),
    ("DISPLAY", ("xclip", "-selection", "clipboard")),
    ("DISPLAY", ("xsel", "--clipboard", "--input")),
    ("WSL_DISTRO_NAME", ("clip.exe",)),
)


def copy_with_program(text: str) -> bool:
    """Returns whether a program took the text. Over SSH none is tried: its clipboard is not the user's."""
    if "SSH_CONNECTION" in os.environ or "SSH_TTY" in os.environ:
        return False
    usable = [command for variable, command in _PROGRAMS if not variable or os.environ.get(variable)]
    return any(_pipe(command, text) for command in usable)


def copy_to_tmux(text: str) -> None:
    """By default tmux ignores a program's own request to the terminal, but passes on its buffer."""
    if "TMUX" in os.environ:
        _pipe(("tmux", "load-buffer", "-w", "-"), text)


def _pipe(command: tuple[str, ...], text: str) -> bool:
    if not shutil.which(command[0]):
        return False
    data = text.encode("utf-16" if command[0] == "clip.exe" else "utf-8")
    environment = os.environ | {"LC_CTYPE": "UTF-8"} if command[0] == "pbcopy" else None
    quiet = subprocess.DEVNULL
    try:
        done = subprocess.run(command, input=data, stdout=quiet, stderr=quiet, timeout=3, env=environment)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == 0
