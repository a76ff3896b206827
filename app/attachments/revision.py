"""A code block as a file, or as a new version of one that was attached."""

import codecs
import difflib
import os
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from chatui.app.attachments.files import MAX_TEXT_BYTES, is_plain
from chatui.app.store.records import Attachment, ChatMessage
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import SHARED, read_bytes, replacing
from chatui.engines.core.paths import user_path

_LINE_RANGE = re.compile(r":[\d-]+$")
_LEAST_LIKENESS = 0.3


def path_of(attachment: Attachment) -> Path:
    return Path(attachment.folder) / user_path(_LINE_RANGE.sub("", attachment.name))


def revised_file(branch: Sequence[ChatMessage], code: str) -> Attachment | None:
    """The attached file that is most like `code`, if any is. A name that the reply gives does not count."""
    files = [one for message in branch for one in message.attachments if one.text and is_plain(path_of(one))]
    words = set(re.findall(r"\w+", code))

    def likeness(attachment: Attachment) -> float:
        own = set(re.findall(r"\w+", attachment.text))
        return len(own & words) / max(len(own | words), 1)

    best = max(reversed(files), key=likeness, default=None)
    return best if best and likeness(best) >= _LEAST_LIKENESS and os.path.isfile(path_of(best)) else None  # noqa: PTH113


@dataclass(frozen=True)
class Revision:
    path: Path
    before: bytes | None
    """None for a new file."""
    after: bytes

    @classmethod
    def of(cls, path: Path, code: str, attached: Attachment | None) -> "Revision":
        """If only some lines of that file were `attached`, the code replaces those. Its line ends and BOM stay."""
        after = f"{code}\n".encode()
        if not os.path.lexists(path):
            return cls(path, None, after)
        before = read_bytes(path, MAX_TEXT_BYTES)
        line_end = b"\r\n" if b"\r\n" in before else b"\n"
        after = after.replace(b"\n", line_end)
        if attached and _LINE_RANGE.search(attached.name) and path_of(attached).resolve() == path.resolve():
            lines = attached.text.removesuffix("\n").encode().replace(b"\n", line_end)
            if before.count(lines) != 1:
                raise ChatuiError(f"The lines {attached.name} have changed, or are there twice. Choose another name.")
            return cls(path, before, before.replace(lines, after.removesuffix(line_end)))
        return cls(path, before, codecs.BOM_UTF8 + after if before.startswith(codecs.BOM_UTF8) else after)

    def difference(self) -> list[str]:
        old, new = (
            data.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n").split("\n")
            for data in (self.before or b"", self.after)
        )
        return list(difflib.unified_diff(old, new, lineterm=""))[2:]

    def apply(self) -> None:
        """The file changes whole or not at all, and keeps its permissions."""
        if (read_bytes(self.path, MAX_TEXT_BYTES) if os.path.lexists(self.path) else None) != self.before:
            raise ChatuiError(f"{self.path} has changed meanwhile, so it was left alone. Try again.")
        try:
            with replacing(self.path.resolve(), SHARED) as file:
                if self.before is not None:
                    os.fchmod(file.fileno(), stat.S_IMODE(self.path.stat().st_mode))
                file.write(self.after)
        except OSError as error:
            raise ChatuiError(f"Cannot write {self.path}: {error.strerror}. Choose another place.") from error
