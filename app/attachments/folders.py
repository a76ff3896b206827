"""The files under a folder, without hidden ones and those that git ignores."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_text

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_MAX_IGNORE_BYTES = 1_000_000
_Rules = tuple[tuple[Path, "GitIgnoreSpec"], ...]


def walk(root: Path, most_depth: int | None = None) -> Iterator[str]:
    """Paths from `root`, the nearest first. A folder's ends in a slash. Links are left out: they may lead anywhere."""
    root = root.resolve()
    pending = deque([(root, "", _rules_above(root))])
    while pending:
        folder, prefix, rules = pending.popleft()
        rules += _rules_in(folder)
        entries: list[os.DirEntry[str]] = []
        with suppress(OSError), os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name.lower())
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            is_visible = entry.name.isprintable() and not entry.name.startswith(".")
            is_ordinary = is_folder or entry.is_file(follow_symlinks=False)
            if is_visible and is_ordinary and not _is_ignored(Path(entry.path), is_folder, rules):
                yield (name := prefix + entry.name + "/" * is_folder)
                if is_folder and (most_depth is None or name.count("/") < most_depth):
                    pending.append((Path(entry.path), name, rules))


def _rules_above(folder: Path) -> _Rules:
    """Those of its repository, if it lies in one."""
    above = [folder, *folder.parents]
    top = next((index for index, one in enumerate(above) if os.path.exists(one / ".git")), 0)  # noqa: PTH110
    return tuple(rule for one in reversed(above[1 : top + 1]) for rule in _rules_in(one))


def _rules_in(folder: Path) -> _Rules:
    from pathspec import GitIgnoreSpec

    with suppress(ChatuiError):
        lines = read_text(folder / ".gitignore", _MAX_IGNORE_BYTES).splitlines()
        return ((folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines))),)
    return ()


def _is_pattern(line: str) -> bool:
    """git passes over a line that it cannot read, where pathspec would refuse the whole file."""
    from pathspec import GitIgnoreSpec

    with suppress(ValueError):
        GitIgnoreSpec.from_lines([line])
        return True
    return False


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):  # The nearest file that has a say decides.
        verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False
