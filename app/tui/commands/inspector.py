"""Commands that look inside a reply and its prompt."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby

from chatui.app import formatting
from chatui.app.session.attachments import prepare
from chatui.app.session.running_reply import request_in
from chatui.app.session.session import Session
from chatui.app.store.records import ChatMessage
from chatui.app.tui.chatlog.candidates import CandidateList
from chatui.app.tui.chatlog.tokens import Inspection
from chatui.app.tui.chatlog.view import ChatLog
from chatui.app.tui.commands.group import CommandGroup, Unavailable, command
from chatui.app.tui.commands.messages import target_reply
from chatui.app.tui.focus import Focus
from chatui.app.tui.toolkit.dialog import OpenDialog
from chatui.app.tui.toolkit.pager import Pager
from chatui.app.tui.toolkit.rows import Span, wrap
from chatui.engines.core.messages import Prompt, Request
from chatui.engines.core.model import Vocabulary


@dataclass(kw_only=True)
class InspectorCommands(CommandGroup):
    heading = "Tokens and the prompt"
    session: Session
    log: ChatLog
    candidates: CandidateList
    focus: Focus
    open_dialog: OpenDialog
    copy: Callable[[str, str], None]

    @command("inspect", "Inspect the reply's tokens", "ctrl+t t")
    def inspect(self, _: str) -> None:
        if self.log.inspection:
            self.focus.close_inspector()
            return
        message = target_reply(self.log)
        if not (tokens := self.session.conversation.tokens(message)):
            raise Unavailable("This reply has no saved tokens: it was edited, imported or stopped at once.")
        self.focus.open_inspector(Inspection(message, tokens))

    @command("prompt", "Show the exact prompt", "f7 p")
    def prompt(self, _: str) -> None:
        session = self.session
        if not (model := session.slot.model):
            raise Unavailable("The prompt depends on the model, and none is ready.")
        if not (messages := self._prompt_messages()):
            raise Unavailable("Write a message first; it need not be sent.")
        values, tools = session.conversation.replies.values, session.toolbox.tools
        exact = model.prompt(self._as_sent() or request_in(session.chat, messages, session.settings, values, tools))
        spans = _prompt_spans(exact, model.tokenizer)
        pager = Pager(
            f"The exact prompt · {formatting.count(len(exact.ids), 'token')}",
            lambda width: wrap(spans, width),
            hints=[("c", "copy", "c")],
            keys={"c": lambda: self.copy(exact.text, "the prompt")},
            at_end=True,
        )
        self.open_dialog(pager)

    def with_nothing_to_do(self) -> Iterable[str]:
        replies = [self.log.selected] if self.log.selected else self.log.branch
        return () if any(message.generation for message in replies) else ("inspect",)

    @command("token")
    def click_token(self, position: str) -> None:
        self._go_to(int(position))

    @command("previous-token", "Go to the previous token", "left", scope="inspector")
    def previous_token(self, _: str) -> None:
        self._go_to(self._inspection.position - 1)

    @command("next-token", "Go to the next token", "right", scope="inspector")
    def next_token(self, _: str) -> None:
        self._go_to(self._inspection.position + 1)

    @command("first-token", "Go to the first token", "home", scope="inspector")
    def first_token(self, _: str) -> None:
        self._go_to(0)

    @command("last-token", "Go to the last token", "end", scope="inspector")
    def last_token(self, _: str) -> None:
        self._go_to(len(self._inspection.tokens) - 1)

    @command("next-unsure", "Go to the next token below 50%", "n", scope="inspector")
    def next_unsure(self, _: str) -> None:
        self._inspection.move_to_unsure(1)
        self.log.reveal_cursor()

    @command("previous-unsure", "Go to the previous token below 50%", "N", scope="inspector")
    def previous_unsure(self, _: str) -> None:
        self._inspection.move_to_unsure(-1)
        self.log.reveal_cursor()

    @command("previous-candidate", "Choose a likelier alternative", "up", scope="inspector")
    def previous_candidate(self, _: str) -> None:
        self.candidates.step(-1)

    @command("next-candidate", "Choose a less likely alternative", "down", scope="inspector")
    def next_candidate(self, _: str) -> None:
        self.candidates.step(1)

    @command("candidate")
    def click_candidate(self, index: str) -> None:
        """The first click chooses a candidate, and the second branches from it."""
        before = self.candidates.chosen
        self.candidates.choose(int(index))
        if self.candidates.chosen == before:
            self._branch()

    @command("branch-here", "Go on from the chosen alternative, as a branch", "enter", scope="inspector")
    def branch_here(self, _: str) -> None:
        self._branch()

    @property
    def _inspection(self) -> Inspection:
        if not self.log.inspection:
            raise Unavailable("Open the token inspector first.")
        return self.log.inspection

    def _go_to(self, position: int) -> None:
        self._inspection.move_to(position)
        self.focus.to_log()
        self.log.reveal_cursor()

    def _branch(self) -> None:
        inspection, chosen = self._inspection, self.candidates.chosen
        message = inspection.message
        if chosen is None or message.generation is None:
            raise Unavailable("The model did not sample this token, so it has no alternatives.")
        if self.session.slot.name != message.generation.model:
            raise Unavailable(f"These are tokens of {message.speaker}. Load that model to go on from one.")
        self.focus.to_end()
        self.session.conversation.branch_at_token(message, inspection.position, chosen)

    def _as_sent(self) -> Request | None:
        """A client's own request, of which the log shows only what fits into a chat."""
        chat = self.session.chat
        return chat.served if chat.is_temporary and not (self.log.selected or self.session.draft.strip()) else None

    def _prompt_messages(self) -> list[ChatMessage]:
        """The branch up to the selected message, or else all of it and the draft. It ends with the user's turn."""
        messages = list(self.log.branch)
        if self.log.selected:
            messages = messages[: messages.index(self.log.selected) + 1]
        elif self.session.draft.strip():
            draft = prepare(self.session.draft)
            messages.append(ChatMessage(role="user", content=draft.text, attachments=draft.attachments))
        while messages and messages[-1].role == "assistant":
            messages.pop()
        return messages


def _prompt_spans(exact: Prompt, tokenizer: Vocabulary) -> list[Span]:
    """Highlights control tokens. They are found by id, since the same letters typed by a user are plain text."""
    controls = tokenizer.control_ids
    runs = [(tokenizer.decode(list(ids)), is_control) for is_control, ids in groupby(exact.ids, controls.__contains__)]
    if "".join(text for text, _ in runs) != exact.text:  # Some tokenizers do not decode to the very same text.
        runs = [(exact.text, False)]
    return [
        Span("↵\n", "faint") if part == "\n" else Span(part.replace("\t", "→   "), "second bold" if is_control else "")
        for text, is_control in runs
        for part in re.split("(\n)", text)
    ]
