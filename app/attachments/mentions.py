"""What a name after `@` or `--attach` stands for: a file, some of its lines, a folder or a glob."""

import hashlib
import os
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from chatui.app import formatting
from chatui.app.attachments.files import is_plain, read_file
from chatui.app.attachments.folders import walk
from chatui.app.safe_text import one_line
from chatui.app.store.records import Attachment
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import user_path

MAX_FILES = 500
MAX_CHARACTERS = 8_000_000
MAX_SEARCHED = 20_000
_LINES = re.compile(r"(.+?)(?::|#L)(\d{1,9})(-L?(\d{1,9})?)?")
_GLOB = re.compile(r"((?:[^*?\[]*/)?)(.*)")


class Found(NamedTuple):
    attachments: tuple[Attachment, ...] = ()
    notice: str = ""


def find(mention: str, folder: Path = Path()) -> Found:
    """Nothing, if it names nothing. A relative name is looked up in `folder`."""
    path, found = folder / user_path(mention), Found()
    if not mention.strip():
        return found
    if os.path.isfile(path):  # noqa: PTH113 (pathlib raises for odd names)
        found = Found((read_file(mention, path),))
    elif os.path.isdir(path):  # noqa: PTH112
        found = _many(mention, mention.rstrip("/") + "/", "", folder)
    elif (lines := _LINES.fullmatch(mention)) and os.path.isfile(file := folder / user_path(lines[1])):  # noqa: PTH113
        found = Found((_lines_of(read_file(mention, file), int(lines[2]), lines[4] if lines[3] else lines[2]),))
    elif "*" in mention and (glob := _GLOB.fullmatch(mention)):
        found = _many(mention, glob[1], glob[2], folder)
    place = os.fspath(folder.absolute()).encode(errors="replace").decode()
    return found._replace(attachments=tuple(replace(one, folder=place) for one in found.attachments))


def _lines_of(whole: Attachment, first: int, last: str | None) -> Attachment:
    lines = whole.text.removesuffix("\n").split("\n") if whole.text else []
    if not 1 <= first <= min(len(lines), int(last or first)):
        raise ChatuiError(f"{whole.name} names no lines: the file has {formatting.count(len(lines), 'line')}.")
    return replace(whole, text="\n".join(lines[first - 1 : int(last or len(lines))]))


def _many(mention: str, base: str, pattern: str, folder: Path) -> Found:
    """A folder gives only plain text. A glob also gives the documents and pictures that it matches."""
    root = folder / user_path(base)
    depth = pattern.count("/") + 1 if pattern and "**" not in pattern else None
    entries = list(islice(walk(root, depth), MAX_SEARCHED + 1))
    names = [name for name in _matching(entries, pattern) if not name.endswith("/")]
    if len(entries) > MAX_SEARCHED or len(names) > MAX_FILES:
        raise ChatuiError(f"{mention} holds too many files; the limit is {MAX_FILES}. Name a smaller folder.")
    attachments, left_out, characters = [], [], 0
    for name in sorted(names):
        try:
            if pattern or is_plain(Path(name)):
                attachments.append(replace(read_file(base.removeprefix("./") + name, root / name), mention=mention))
                characters += len(attachments[-1].text) + len(attachments[-1].picture)
            else:
                left_out.append(name)
        except ChatuiError:
            left_out.append(name)
        if characters > MAX_CHARACTERS:
            raise ChatuiError(f"{mention} holds more than {MAX_CHARACTERS:,} characters. Name a smaller folder.")
    if not attachments and (left_out or not pattern):
        raise ChatuiError(f"{mention} holds no text file that is neither hidden nor ignored. Name a file itself.")
    listed = f"{formatting.count(len(left_out), 'file')} ({one_line(', '.join(left_out), 200)})"
    return Found(tuple(attachments), f"Left out of {mention}, as too large or not text: {listed}." if left_out else "")


def _matching(names: list[str], pattern: str) -> list[str]:
    from pathspec import GitIgnoreSpec

    try:
        return [*map(str, GitIgnoreSpec.from_lines([f"/{pattern}"]).match_files(names))] if pattern else names
    except ValueError:
        return []


def digest_of(attachment: Attachment) -> str:
    """Of the whole that was read."""
    return attachment.whole_digest or hashlib.sha256((attachment.text + attachment.picture).encode()).hexdigest()


def refreshed(attachments: Sequence[Attachment]) -> tuple[tuple[Attachment, ...], list[str]]:
    """Them as they are on disk now, and the names of those that differ. One that cannot be read any more stays."""
    result: list[Attachment] = []
    changed: list[str] = []
    for mention in dict.fromkeys(one.mention or one.name for one in attachments):
        old = tuple(one for one in attachments if mention == (one.mention or one.name))
        try:
            new = find(mention, Path(old[0].folder)).attachments or old
        except ChatuiError:
            new = old
        before, after = ({one.name: digest_of(one) for one in group} for group in (old, new))
        changed += [name for name in before | after if before.get(name) != after.get(name)]
        result += old if before == after else new
    return tuple(result), changed
