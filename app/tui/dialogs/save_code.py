"""Choosing the file for a code block, and agreeing to what it changes there."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from pygments.lexers import find_lexer_class_by_name
from pygments.util import ClassNotFound

from chatui.app.attachments.revision import Revision, path_of, revised_file
from chatui.app.markdown import language_of
from chatui.app.store.records import ChatMessage
from chatui.app.tui.toolkit.dialog import OpenDialog
from chatui.app.tui.toolkit.input_dialog import TextDialog
from chatui.app.tui.toolkit.pager import Pager
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, paragraph, wrap
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import user_path

_LINE_STYLES = {"+": "good", "-": "bad", "@": "muted"}


def save_code(
    branch: Sequence[ChatMessage], info: str, code: str, open_dialog: OpenDialog, flash: Callable[[str], None]
) -> None:
    attached = revised_file(branch, code)

    def save_as(name: str) -> None:
        revision = Revision.of(user_path(name).absolute(), code, attached)
        if revision.before is None:
            revision.apply()
            flash(f"Saved {revision.path}")
        elif revision.before == revision.after:
            raise ChatuiError(f"{revision.path} holds exactly this already.")
        else:
            dialog.close()
            open_dialog(_Difference(revision, flash))

    about = "This looks like a new version of the attached file. " if attached else ""
    about += "If the file exists, you see the changes first."
    name = str(path_of(attached)) if attached else f"code{_suffix(info)}"
    dialog = TextDialog("Save the code", name, save_as, about=about, replacing=True)
    open_dialog(dialog)


class _Difference(Pager):
    def __init__(self, revision: Revision, flash: Callable[[str], None]) -> None:
        keys = {"y": self._apply, "n": self.close}
        super().__init__(
            "Apply these changes?", self._rows, hints=[("y", "apply", "y"), ("n", "leave", "n")], keys=keys
        )
        self._revision, self._flash = revision, flash

    def _rows(self, width: int) -> list[Row]:
        lines = self._revision.difference()
        added, removed = (sum(line.startswith(sign) for line in lines) for sign in "+-")
        rows = [*paragraph(f"{self._revision.path}: {added:,} lines added, {removed:,} removed", width, "bold"), BLANK]
        for line in lines:
            rows += wrap([Span(line.expandtabs(4), _LINE_STYLES.get(line[:1], ""))], width, at_words=False)
        return rows

    def _apply(self) -> None:
        self.close()
        self._revision.apply()
        self._flash(f"Changed {self._revision.path}")


def _suffix(info: str) -> str:
    with suppress(ClassNotFound):
        patterns = find_lexer_class_by_name(language_of(info)).filenames
        return next((pattern[1:] for pattern in patterns if pattern.startswith("*.")), ".txt")
    return ".txt"
