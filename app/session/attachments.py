"""`@path` in a message, and the limits on what can be sent."""

import os
import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from chatui.app.store.records import Attachment
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_text
from chatui.engines.core.paths import user_path

MESSAGE_LIMIT = 1_000_000
ATTACHMENT_LIMIT_BYTES = 2_000_000
_MENTION = re.compile(r'(?<!\S)@(?:"([^"\n]{1,4096})"|(\S{1,4096}))')
_UNFINISHED_MENTION = re.compile(r'(?<!\S)@(?:"([^"\n]*)|([^\s"]*))$')
_MOST_LISTED = 5000


class Outgoing(NamedTuple):
    text: str
    attachments: tuple[Attachment, ...]


def check_length(characters: int) -> None:
    if characters > MESSAGE_LIMIT:
        raise ChatuiError(f"A message may have {MESSAGE_LIMIT:,} characters, not {characters:,}. Send it in parts.")


def prepare(text: str, attached: Sequence[Attachment] = ()) -> Outgoing:
    """Read the files that `text` mentions, unless they are `attached` already. `@words` that name no file are text."""
    check_length(len(text))
    known = {attachment.name: attachment for attachment in attached}
    found: dict[str, Attachment] = {}
    for mention in dict.fromkeys(quoted or bare for quoted, bare in _MENTION.findall(text)):
        for name in (mention, mention.rstrip(".,;:!?)")):
            if name in known or os.path.isfile(user_path(name)):  # noqa: PTH113 (pathlib raises for odd names)
                found[name] = known.get(name) or Attachment(name, read_text(user_path(name), ATTACHMENT_LIMIT_BYTES))
                break
    return Outgoing(text, tuple(found.values()))


def path_completions(before_cursor: str) -> tuple[int, list[str]]:
    """How many characters before the cursor are an unfinished mention, and the mentions that could replace them."""
    if not (match := _UNFINISHED_MENTION.search(before_cursor[-4096:])):
        return 0, []
    folder, slash, start = (match[1] or match[2] or "").rpartition("/")
    try:
        with os.scandir(user_path(folder + slash)) as entries:
            names = [
                f"{entry.name}/" if entry.is_dir() else entry.name
                for entry in islice(entries, _MOST_LISTED)
                if entry.name.lower().startswith(start.lower()) and (start or not entry.name.startswith("."))
            ]
    except (OSError, ValueError):
        return 0, []
    paths = [folder + slash + name for name in sorted(names, key=str.lower) if name.isprintable()]
    return len(match[0]), [_mention(path) for path in paths]


def _mention(path: str) -> str:
    if path.endswith("/"):
        return f'@"{path}' if " " in path else f"@{path}"
    return f'@"{path}" ' if " " in path else f"@{path} "
