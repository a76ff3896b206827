"""Getting a path into the composer: completing it, and taking a file that is dropped on the terminal."""

import os
import re
import shlex
import time
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from chatui.app.attachments.folders import walk
from chatui.engines.core.paths import user_path

_UNFINISHED_MENTION = re.compile(r'(?<!\S)@(?:"([^"\n]*)|([^\s"]*))$')
_FILE_URL = re.compile(r"file://[^/]*(/.*)")
_MOST_LISTED = 5000
_MOST_FUZZY = 50
_WALK_S, _WALK_KEPT_S = 0.15, 10
_LONGEST_DROP = 20_000


def path_completions(before_cursor: str) -> tuple[int, list[str]]:
    """How many characters before the cursor are an unfinished mention, and the mentions that could replace them.

    Names that begin so come first, and then the paths below that have its letters in order.
    """
    if not (match := _UNFINISHED_MENTION.search(before_cursor[-4096:])):
        return 0, []
    typed = match[1] or match[2] or ""
    folder, slash, start = typed.rpartition("/")
    base = folder + slash
    try:
        with os.scandir(user_path(base)) as entries:
            names = [
                f"{entry.name}/" if entry.is_dir() else entry.name
                for entry in islice(entries, _MOST_LISTED)
                if entry.name.lower().startswith(start.lower()) and (start or not entry.name.startswith("."))
            ]
    except (OSError, ValueError):
        base, start, names = "", typed, []
    names = sorted(filter(str.isprintable, names), key=str.lower)
    if len(start) > 1:
        names += _fuzzy(start.lower(), _listing(user_path(base).absolute(), int(time.monotonic() / _WALK_KEPT_S)))
    return len(match[0]), [as_mention(base + name) for name in dict.fromkeys(names)]


@lru_cache(4)
def _listing(folder: Path, period: int) -> list[str]:
    """As much as can be listed between two keys."""
    names, deadline = [], time.monotonic() + _WALK_S
    for name in islice(walk(folder), _MOST_LISTED):
        names.append(name)
        if time.monotonic() > deadline:
            break
    return names


def _fuzzy(letters: str, paths: list[str]) -> list[str]:
    def rank(path: str) -> tuple[bool, bool, int]:
        name = path.rstrip("/").rpartition("/")[2].lower()
        return letters not in name, letters not in path.lower(), len(path)

    in_order = re.compile("".join(f"[^{re.escape(letter)}]*+{re.escape(letter)}" for letter in letters))
    return sorted((path for path in paths if in_order.match(path.lower())), key=rank)[:_MOST_FUZZY]


def as_mention(path: str) -> str:
    """That of a folder stays open, to be completed further."""
    is_quoted = re.search(r"\s", path)
    if path.endswith("/"):
        return f'@"{path}' if is_quoted else f"@{path}"
    return f'@"{path}" ' if is_quoted else f"@{path} "


def dropped_mentions(pasted: str) -> str:
    """Empty unless the paste is nothing but full paths of files: bare, quoted, escaped or as URLs."""
    text = pasted.strip()
    if len(text) > _LONGEST_DROP:
        return ""
    readings = [text.splitlines(), re.findall(r'"([^"]+)"', text) if re.fullmatch(r'("[^"]+"\s*)+', text) else []]
    with suppress(ValueError):
        readings.append(shlex.split(text))
    for words in readings:
        paths = [unquote(url[1]) if (url := _FILE_URL.fullmatch(word)) else word for word in words]
        if paths and all(_is_droppable(path) for path in paths):
            return "".join(as_mention(path.rstrip("/")) for path in paths)
    return ""


def _is_droppable(path: str) -> bool:
    is_full = os.path.isabs(path) and len(path.rstrip("/")) > 1  # noqa: PTH117
    return is_full and '"' not in path and path.isprintable() and os.path.exists(path)  # noqa: PTH110
