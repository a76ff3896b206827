"""Commands on one message: the selected one, or else the last that they can act on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from chatui.app import formatting
from chatui.app.markdown import code_blocks
from chatui.app.safe_text import one_line
from chatui.app.session import branching
from chatui.app.session.attachments import prepare
from chatui.app.store.records import ChatMessage, DrawnToken
from chatui.app.tui.commands.targets import need_model, reply_in_view, target
from chatui.app.tui.dialogs.compare import Comparison
from chatui.app.tui.picker import open_picker
from chatui.app.tui.toolkit.choice_list import Choice
from chatui.app.tui.toolkit.command import Group, Unavailable
from chatui.app.tui.toolkit.input_dialog import TextDialog
from chatui.app.tui.toolkit.list_dialog import ListDialog
from chatui.engines.core.errors import ChatuiError

if TYPE_CHECKING:
    from chatui.app.tui.screen import ChatScreen

group = Group("Messages")


@group.command("edit", "Edit the message, as a branch", "e")
def edit(screen: ChatScreen, _: str) -> None:
    session, message = screen.session, target(screen, "user")
    session.stop_reply()

    def accept(text: str) -> None:
        if not text.strip():
            raise ChatuiError("A message cannot be empty. To remove it, close this and delete it.")
        attachments = prepare(text, message.attachments).attachments if message.role == "user" else ()
        session.stop_reply()
        edited = branching.edit(session.chat, message, text, attachments)
        session.store.keep(session.chat, edited)
        screen.write()
        if edited.role == "user" and session.slot.name:
            session.answer(edited.id)

    hints = [("enter", "send" if message.role == "user" else "save", "enter")]
    screen.app.push_screen(TextDialog("Edit the message", message.content, accept, lines=True, hints=hints))


@group.command("retry", "Try again, with the present settings", "ctrl+r r")
def retry(screen: ChatScreen, _: str) -> None:
    message = target(screen)
    need_model(screen)
    screen.write()
    screen.session.answer(message.id if message.role == "user" else message.parent)


@group.command("retry-with", "Try again with another model", "m")
def retry_with(screen: ChatScreen, _: str) -> None:
    target(screen)

    def chosen(name: str) -> None:
        if name != screen.session.slot.name:
            screen.session.use_model(name)
        retry(screen, "")

    open_picker(screen.downloads, chosen, "Try again with")


@group.command("continue", "Continue a stopped reply", "g")
def continue_reply(screen: ChatScreen, _: str) -> None:
    session, message = screen.session, reply_in_view(screen)
    need_model(screen)

    def start() -> Sequence[DrawnToken]:
        model, tokens = session.slot.model, session.store.tokens(session.chat, message)
        assert model
        if tokens and message.generation and message.generation.model == model.name:
            return tokens
        return [DrawnToken(id, model.tokenizer.piece(id), None, ()) for id in model.tokenizer.encode(message.content)]

    screen.write()
    session.answer(message.parent, start)


@group.command("answer", "End the thinking and get the answer", "f8 a")
def answer(screen: ChatScreen, _: str) -> None:
    if not (reply := screen.session.reply) or not reply.is_thinking:
        raise Unavailable("The model is not thinking.")
    reply.control.end_thinking = True


@group.command("fold", "Unfold or fold reasoning or a long message", "space")
def fold(screen: ChatScreen, _: str) -> None:
    screen.chat_log.toggle_fold(target(screen))


@group.command("copy", "Copy the message", "ctrl+y c")
def copy(screen: ChatScreen, _: str) -> None:
    screen.copy(target(screen).content, "the message")


@group.command("copy-code", "Copy a code block", "b", argument="[NUMBER]")
def copy_code(screen: ChatScreen, number: str) -> None:
    if not (blocks := code_blocks(target(screen).content)):
        raise Unavailable("This message has no code block.")
    choices = [
        Choice(
            code,
            one_line(code.strip().partition("\n")[0]),
            one_line(f"{language} {formatting.count(len(code.splitlines()), 'line')}"),
        )
        for language, code in blocks
    ]
    if len(blocks) == 1 or (number.isdecimal() and 1 <= int(number) <= len(blocks)):
        screen.copy(blocks[int(number) - 1 if len(blocks) > 1 else 0][1], "the code")
    else:
        screen.app.push_screen(ListDialog("Copy a code block", lambda code: screen.copy(code, "the code"), choices))


@group.command("delete", "Delete the message, as a branch", "d delete")
def delete(screen: ChatScreen, _: str) -> None:
    session, log, message = screen.session, screen.chat_log, target(screen)
    session.stop_reply()
    place = log.branch.index(message)
    session.undo.append(session.chat.current)
    session.store.keep(session.chat, *branching.delete(session.chat, message))
    if log.selected and log.branch:
        log.select(log.branch[min(place, len(log.branch) - 1)])
    screen.flash(f"Deleted. {screen.keymap.label('undo', True) if log.selected else '/undo'} brings it back.")


@group.command("undo", "Undo the deletion", "u")
def undo(screen: ChatScreen, _: str) -> None:
    session, chat = screen.session, screen.session.chat
    if not (session.undo or chat.children(chat.current)):
        raise Unavailable("There is no deletion to undo.")
    session.stop_reply()
    if session.undo:
        chat.current = session.undo.pop()
    else:
        chat.show(chat.children(chat.current)[-1])
    session.store.keep(chat)
    screen.flash("Restored.")


@group.command("previous-branch", "Show the previous branch", "left")
def previous_branch(screen: ChatScreen, _: str) -> None:
    _step(screen, -1)


@group.command("next-branch", "Show the next branch", "right")
def next_branch(screen: ChatScreen, _: str) -> None:
    _step(screen, 1)


@group.command("compare", "Compare two branches side by side", "s")
def compare(screen: ChatScreen, _: str) -> None:
    message = _forked(screen)
    siblings = screen.session.chat.children(message.parent)
    running = screen.session.reply.message if screen.session.reply else None
    screen.app.push_screen(Comparison(siblings, message, running, lambda kept: _show(screen, kept)))


def _forked(screen: ChatScreen) -> ChatMessage:
    log, chat = screen.chat_log, screen.session.chat
    for message in [log.selected] if log.selected else reversed(log.branch):
        if len(chat.children(message.parent)) > 1:
            return message
    raise Unavailable("There is no other branch here. Edit a message or try again to make one.")


def _step(screen: ChatScreen, direction: int) -> None:
    message = _forked(screen)
    siblings = screen.session.chat.children(message.parent)
    _show(screen, siblings[(siblings.index(message) + direction) % len(siblings)])


def _show(screen: ChatScreen, message: ChatMessage) -> None:
    session = screen.session
    session.stop_reply()
    session.chat.show(message)
    session.store.keep(session.chat)
    screen.select(message)
