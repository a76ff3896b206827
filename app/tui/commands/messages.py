"""Commands on one message: the selected one, or else the last that they can act on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from chatui.app.session.attachments import Outgoing, prepare
from chatui.app.session.session import Session
from chatui.app.store.records import ChatMessage
from chatui.app.tui.chatlog.message import can_fold
from chatui.app.tui.chatlog.view import ChatLog
from chatui.app.tui.commands.group import CommandGroup, Unavailable, command
from chatui.app.tui.commands.models import stopping_warning
from chatui.app.tui.dialogs.sending import Attachments, ask_if_changed, check_and_send
from chatui.app.tui.focus import Focus
from chatui.app.tui.picker import OpenPicker
from chatui.app.tui.toolkit.dialog import OpenDialog
from chatui.app.tui.toolkit.input_dialog import TextDialog
from chatui.app.tui.toolkit.keymap import Keymap


def target(log: ChatLog, role: str | None = None) -> ChatMessage:
    """The selected message, or else the last one, of `role` if that is given."""
    if log.selected:
        return log.selected
    for message in reversed(log.branch):
        if role is None or message.role == role:
            return message
    raise Unavailable("There is no message for that yet.")


def target_reply(log: ChatLog) -> ChatMessage:
    message = target(log, "assistant")
    if message.role != "assistant":
        raise Unavailable("Select a reply for that.")
    return message


@dataclass(kw_only=True)
class MessageCommands(CommandGroup):
    heading = "Messages"
    session: Session
    keymap: Keymap
    log: ChatLog
    focus: Focus
    open_dialog: OpenDialog
    open_picker: OpenPicker
    flash: Callable[[str], None]
    copy: Callable[[str, str], None]

    @command("edit", "Edit the message, as a branch", "e")
    def edit(self, _: str) -> None:
        message = target(self.log, "user")

        def accept(text: str) -> None:
            outgoing = prepare(text, message.attachments) if message.role == "user" else Outgoing(text, ())
            if not (outgoing.attachments or outgoing.missing):
                self._send_edited(message, outgoing)
                return
            dialog.close()
            self._ask_and_send_edited(message, outgoing)

        self.session.conversation.replies.stop()
        hints = [("enter", "send" if message.role == "user" else "save", "enter")]
        dialog = TextDialog("Edit the message", message.content, accept, multiline=True, hints=hints)
        self.open_dialog(dialog)

    @command("retry", "Try again, with the present settings", "ctrl+r r")
    def retry(self, _: str) -> None:
        self._retry()

    @command("retry-with", "Try again with another model", "m")
    def retry_with(self, _: str) -> None:
        def retry_with_model(name: str) -> None:
            if name != self.session.slot.name:
                self.session.use_model(name)
            self._retry()

        target(self.log)  # With nothing to retry, say so before the picker opens.
        self.open_picker(retry_with_model, title="Try again with", warning=stopping_warning(self.session))

    @command("continue", "Continue a stopped reply", "g")
    def continue_reply(self, _: str) -> None:
        message = target_reply(self.log)
        self._require_model()
        self.focus.to_end()
        self.session.conversation.continue_reply(message)

    @command("answer", "End the thinking and get the answer", "f8 a")
    def answer(self, _: str) -> None:
        reply = self.session.reply
        if not (reply and reply.is_thinking):
            raise Unavailable("The model is not thinking.")
        reply.control.end_thinking = True

    @command("fold", "Unfold or fold reasoning, calls or a long message", "space")
    def fold(self, _: str) -> None:
        self.log.toggle_fold(target(self.log))

    @command("copy", "Copy the message", "ctrl+y c")
    def copy_message(self, _: str) -> None:
        self.copy(target(self.log).content, "the message")

    @command("delete", "Delete the message, as a branch", "d delete")
    def delete(self, _: str) -> None:
        log, message = self.log, target(self.log)
        index = log.branch.index(message)
        self.session.conversation.delete(message)
        if log.selected and log.branch:
            log.select(log.branch[min(index, len(log.branch) - 1)])
        undo_key = self.keymap.label("undo", in_log=True) if log.selected else "/undo"
        self.flash(f"Deleted. {undo_key} brings it back.")

    @command("undo", "Undo the deletion", "u")
    def undo(self, _: str) -> None:
        if not self.session.conversation.undo_delete():
            raise Unavailable("There is no deletion to undo.")
        self.flash("Restored.")

    @command("previous-branch", "Show the previous branch", "left")
    def previous_branch(self, _: str) -> None:
        self._step_branch(-1)

    @command("next-branch", "Show the next branch", "right")
    def next_branch(self, _: str) -> None:
        self._step_branch(1)

    @command("compare", "Compare two branches side by side", "s")
    def compare(self, _: str) -> None:
        from chatui.app.tui.dialogs.compare import Comparison

        message = self._fork()
        siblings = self.session.chat.children(message.parent)
        running = [reply.message for reply in self.session.conversation.replies.running]
        self.open_dialog(Comparison(siblings, message, running, self._switch_branch))

    def with_nothing_to_do(self) -> Iterator[str]:
        log, session = self.log, self.session
        if not (session.reply and session.reply.is_thinking):
            yield "answer"
        if not session.conversation.can_undo_delete:
            yield "undo"
        if all(len(session.chat.children(one.parent)) < 2 for one in ([log.selected] if log.selected else log.branch)):
            yield from ("previous-branch", "next-branch", "compare")
        if not log.branch:
            yield from ("edit", "retry", "retry-with", "continue", "fold", "copy", "delete")
            return
        message = target(log)
        if message.role == "user" or (
            message.generation and message.generation.ending == "stop" and not message.edited
        ):
            yield "continue"
        if not can_fold(message):
            yield "fold"

    def _require_model(self) -> None:
        if not self.session.slot.name:
            raise Unavailable(f"Choose a model first: {self.keymap.label('model')}")

    def _retry(self) -> None:
        message = target(self.log)
        self._require_model()
        earlier = self.log.branch[: self.log.branch.index(message) + 1]  # Tool calls may lie in between.
        prompt = next((one for one in reversed(earlier) if one.role == "user"), message)

        def go_on(files: Attachments) -> None:
            if files is prompt.attachments:
                self.focus.to_end()
                self.session.conversation.retry(message)
            else:
                send = partial(self._send_edited, prompt)
                check_and_send(self.session, self.open_dialog, Outgoing(prompt.content, files), send)

        ask_if_changed(self.open_dialog, prompt.attachments, go_on)

    def _ask_and_send_edited(self, message: ChatMessage, outgoing: Outgoing) -> None:
        """While a question is open the text waits in the draft, so it stays there if the question is dismissed."""
        draft = self.session.draft
        self.session.conversation.outbox.take_back(outgoing.text)

        def send(checked: Outgoing) -> None:
            self.session.draft = draft
            self._send_edited(message, checked)

        def check(files: Attachments) -> None:
            check_and_send(self.session, self.open_dialog, outgoing._replace(attachments=files), send)

        ask_if_changed(self.open_dialog, outgoing.attachments, check)

    def _send_edited(self, message: ChatMessage, outgoing: Outgoing) -> None:
        self.session.conversation.edit(message, outgoing.text, outgoing.attachments)
        self.focus.to_end()

    def _fork(self) -> ChatMessage:
        """The selected message, or else the last one that has siblings."""
        messages = [self.log.selected] if self.log.selected else self.log.branch[::-1]
        for message in messages:
            if len(self.session.chat.children(message.parent)) > 1:
                return message
        raise Unavailable("There is no other branch here. Edit a message or try again to make one.")

    def _step_branch(self, direction: int) -> None:
        message = self._fork()
        siblings = self.session.chat.children(message.parent)
        if (sweep := self.session.sweep) and message in sweep.messages:  # Any other would close the sweep.
            siblings = sweep.messages
        self._switch_branch(siblings[(siblings.index(message) + direction) % len(siblings)])

    def _switch_branch(self, message: ChatMessage) -> None:
        self.session.conversation.switch_branch(message)
        self.focus.to_message(message)
