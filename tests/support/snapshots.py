"""Compares a screen with a stored one. `cat` shows a snapshot; UPDATE_SNAPSHOTS=1 writes them anew."""

import os
import re
from pathlib import Path

from rich.color import ColorSystem

FOLDER = Path(__file__).parents[1] / "app" / "flows" / "snapshots"


def coloured(strip):
    def code(segment):
        return segment.style.render(segment.text, color_system=ColorSystem.TRUECOLOR) if segment.style else segment.text

    return "".join(map(code, strip.simplify()))


def assert_as_stored(app, name):
    path, drawn = FOLDER / f"{name}.ansi", "\n".join(map(coloured, app.strips)) + "\n"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(drawn, encoding="utf-8")
    stored = path.read_text(encoding="utf-8")
    assert app.lines == re.sub(r"\x1b\[[\d;]*m", "", stored).splitlines()
    assert drawn == stored
