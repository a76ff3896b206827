"""Commands on tools and their calls."""

from collections.abc import Iterable
from dataclasses import dataclass

from chatui.app.session.session import Session
from chatui.app.tools.round import Answer
from chatui.app.tools.toolbox import Toolbox
from chatui.app.tui.commands.group import CommandGroup, Unavailable, command
from chatui.app.tui.toolkit.dialog import OpenDialog
from chatui.app.tui.toolkit.pager import Pager
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, clipped, joined, paragraph

TYPED_ANSWERS = {"y": "allow", "yes": "allow", "n": "deny", "no": "deny", "a": "always", "always": "always"}
"""These are sent with Enter, so that a letter of a message that is being written cannot allow a call."""


@dataclass(kw_only=True)
class ToolCommands(CommandGroup):
    heading = "Tools"
    session: Session
    open_dialog: OpenDialog

    @command("tools", "List the tools")
    def tools(self, _: str) -> None:
        toolbox = self.session.toolbox
        if not toolbox.tools:
            raise Unavailable(
                "There are no tools. Start chatui with --mcp FILE." if toolbox.is_ready else "The servers are starting."
            )
        self.open_dialog(Pager("Tools", lambda width: _tool_rows(toolbox, width)))

    def with_nothing_to_do(self) -> Iterable[str]:
        calls = self.session.conversation.replies.round
        return () if calls and calls.asking else ("allow", "deny", "always")

    @command("allow", "Run the call that waits; or send y")
    def allow(self, _: str) -> None:
        self._answer("yes")

    @command("deny", "Refuse the call that waits; or send n")
    def deny(self, _: str) -> None:
        self._answer("no")

    @command("always", "Run that tool without asking, until you quit; or send a")
    def always(self, _: str) -> None:
        self._answer("always")

    def _answer(self, answer: Answer) -> None:
        replies = self.session.conversation.replies
        if not (replies.round and replies.round.asking):
            raise Unavailable("No call is waiting.")
        replies.answer_call(answer)


def _tool_rows(toolbox: Toolbox, width: int) -> list[Row]:
    rows: list[Row] = []
    for tool in toolbox.tools:
        about = toolbox.server_of(tool.name) or "", "runs without asking" if tool.name in toolbox.allowed else ""
        rows.append(clipped(joined([Span(tool.name, "bold"), *(Span(text, "muted") for text in about)]), width))
        rows += [*paragraph(tool.description.strip(), width, "muted"), BLANK]
    return rows
