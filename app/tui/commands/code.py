"""Commands on the code blocks of the selected or the last message."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.tui.chatlog.view import ChatLog
from chatui.app.tui.commands.group import CommandGroup, Unavailable, command
from chatui.app.tui.commands.messages import MessageCommands, target
from chatui.app.tui.toolkit.choice_list import Choice
from chatui.app.tui.toolkit.dialog import OpenDialog
from chatui.app.tui.toolkit.list_dialog import ListDialog

_Block = tuple[str, str]
"""What follows its opening fence, and its code."""


@dataclass(kw_only=True)
class CodeCommands(CommandGroup):
    heading = MessageCommands.heading

    log: ChatLog
    open_dialog: OpenDialog
    flash: Callable[[str], None]
    copy: Callable[[str, str], None]

    @command("copy-code", "Copy a code block", "b", argument="[NUMBER]")
    def copy_code(self, number: str) -> None:
        self._with_block(number, "Copy a code block", lambda block: self.copy(block[1], "the code"))

    @command("save-code", "Save a code block, or apply it to a file", "f", argument="[NUMBER]")
    def save_code(self, number: str) -> None:
        from chatui.app.tui.dialogs.save_code import save_code

        earlier = self.log.branch[: self.log.branch.index(target(self.log))] if self.log.branch else []
        self._with_block(
            number, "Save a code block", lambda block: save_code(earlier, *block, self.open_dialog, self.flash)
        )

    def with_nothing_to_do(self) -> Iterable[str]:
        return () if self.log.branch and self._blocks() else ("copy-code", "save-code")

    def _blocks(self) -> list[_Block]:
        from chatui.app.markdown import code_blocks

        return code_blocks(target(self.log).content)

    def _with_block(self, number: str, title: str, act: Callable[[_Block], None]) -> None:
        blocks = self._blocks()
        if not blocks:
            raise Unavailable("This message has no code block.")
        if len(blocks) == 1:
            act(blocks[0])
        elif number.isdecimal() and 1 <= int(number) <= len(blocks):
            act(blocks[int(number) - 1])
        else:
            self.open_dialog(ListDialog(title, act, [*map(_choice, blocks)]))


def _choice(block: _Block) -> Choice[_Block]:
    language, code = block
    length = formatting.count(len(code.splitlines()), "line")
    return Choice(block, one_line(code.strip().partition("\n")[0]), one_line(f"{language} {length}"))
