"""`@path` in a message, and the limit on its length."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from chatui.app.attachments.mentions import Found, find
from chatui.app.store.records import Attachment
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import user_path

MESSAGE_LIMIT = 1_000_000
_MENTION = re.compile(r'(?<!\S)@(?:"([^"\n]{1,4096})"(:[\d-]+)?|(\S{1,4096}))')
_CODE_BLOCK = re.compile(r"^ *```.*?(^ *```|\Z)", re.DOTALL | re.MULTILINE)
_LIKE_A_PATH = re.compile(r"[^()]*(/|\.[A-Za-z]\w{0,4}(:[\d-]+)?$)[^()]*")


class Outgoing(NamedTuple):
    text: str
    attachments: tuple[Attachment, ...]
    notices: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    """The mentions that look like a path, and attach nothing."""


def check_length(characters: int) -> None:
    if characters > MESSAGE_LIMIT:
        raise ChatuiError(f"A message may have {MESSAGE_LIMIT:,} characters, not {characters:,}. Send it in parts.")


def prepare(text: str, attached: Sequence[Attachment] = ()) -> Outgoing:
    """Read the files that `text` mentions, unless they are `attached` already. `@words` that name no file are text."""
    check_length(len(text))
    attachments: dict[str, Attachment] = {}
    notices, missing, prose = [], [], set(_mentions(_CODE_BLOCK.sub("", text)))
    for mention in _mentions(text):
        bare = mention.rstrip(".,;:!?)")
        if mention not in prose and not os.path.isfile(user_path(bare)):  # noqa: PTH113 (pathlib raises for odd names)
            continue  # In code, `@app` and `@*` are far more often code than a folder or a glob.
        found = _find(mention, attached)
        if not found.attachments:
            found = _find(bare, attached)
        attachments |= {one.name: one for one in found.attachments}
        notices.append(found.notice)
        if not found.attachments and _LIKE_A_PATH.fullmatch(bare):
            missing.append(bare)
    return Outgoing(text, tuple(attachments.values()), tuple(filter(None, notices)), tuple(missing))


def _mentions(text: str) -> list[str]:
    return list(dict.fromkeys(quoted + lines or bare for quoted, lines, bare in _MENTION.findall(text)))


def _find(mention: str, attached: Sequence[Attachment]) -> Found:
    known = tuple(one for one in attached if mention == (one.mention or one.name))
    return Found(known) if known else find(mention)
