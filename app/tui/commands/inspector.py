"""Commands that look inside a reply and its prompt."""

from __future__ import annotations

import re
from itertools import groupby
from typing import TYPE_CHECKING

from chatui.app import formatting
from chatui.app.session.attachments import prepare
from chatui.app.session.running_reply import request_for
from chatui.app.store.records import ChatMessage, DrawnToken
from chatui.app.tui.chatlog.tokens import Inspection
from chatui.app.tui.commands.targets import reply_in_view
from chatui.app.tui.toolkit.command import Group, Unavailable
from chatui.app.tui.toolkit.pager import Reader
from chatui.app.tui.toolkit.rows import Span, wrap
from chatui.engines.core.conversation import Prompt

if TYPE_CHECKING:
    from chatui.app.tui.screen import ChatScreen
    from chatui.engines.text.tokenizer import Tokenizer

group = Group("Tokens and the prompt")


@group.command("inspect", "Inspect the reply's tokens", "ctrl+t t")
def inspect(screen: ChatScreen, _: str) -> None:
    if screen.chat_log.inspection:
        screen.inspect(None)
        return
    message = reply_in_view(screen)
    if not (tokens := screen.session.store.tokens(screen.session.chat, message)):
        raise Unavailable("This reply has no tokens on record: it was edited, imported or stopped at once.")
    screen.inspect(Inspection(message, tokens))


@group.command("prompt", "Show the exact prompt", "f7 p")
def prompt(screen: ChatScreen, _: str) -> None:
    session, log = screen.session, screen.chat_log
    if not (model := session.slot.model):
        raise Unavailable("The prompt depends on the model, and none is ready.")
    branch = log.branch[: log.branch.index(log.selected) + 1] if log.selected else list(log.branch)
    if session.draft.strip() and not log.selected:
        draft = prepare(session.draft)
        branch.append(ChatMessage(role="user", content=draft.text, attachments=draft.attachments))
    while branch and branch[-1].role == "assistant":
        branch.pop()
    if not branch:
        raise Unavailable("Write a message first; it need not be sent.")
    exact = model.prompt(request_for(session.chat, branch, session.settings))
    spans = _prompt_spans(exact, model.tokenizer)
    reader = Reader(
        f"The exact prompt · {formatting.count(len(exact.ids), 'token')}",
        lambda width: wrap(spans, width),
        hints=[("c", "copy", "c")],
        keys={"c": lambda: screen.copy(exact.text, "the prompt")},
        at_end=True,
    )
    screen.app.push_screen(reader)


def _prompt_spans(exact: Prompt, tokenizer: Tokenizer) -> list[Span]:
    """Control tokens stand out. They are told by their ids, as the same letters typed by a user are plain text."""
    controls = set(tokenizer.controls.values())
    runs = [(tokenizer.decode(list(ids)), is_control) for is_control, ids in groupby(exact.ids, controls.__contains__)]
    if "".join(text for text, _ in runs) != exact.text:  # Some tokenizers do not decode to the very same text.
        runs = [(exact.text, False)]
    return [
        Span("↵\n", "faint") if part == "\n" else Span(part.replace("\t", "→   "), "second bold" if is_control else "")
        for text, is_control in runs
        for part in re.split("(\n)", text)
    ]


def _inspection(screen: ChatScreen) -> Inspection:
    if not screen.chat_log.inspection:
        raise Unavailable("Open the token inspector first.")
    return screen.chat_log.inspection


@group.command("token")
def go_to_token(screen: ChatScreen, position: str) -> None:
    _inspection(screen).move_to(int(position))
    screen.set_focus(screen.chat_log)
    screen.chat_log.reveal_cursor()


def _declare_move(name: str, title: str, keys: str, step: int) -> None:
    @group.command(name, title, keys, scope="inspector")
    def move(screen: ChatScreen, _: str) -> None:
        go_to_token(screen, str(_inspection(screen).position + step))


_declare_move("previous-token", "Go to the previous token", "left", -1)
_declare_move("next-token", "Go to the next token", "right", 1)
_declare_move("first-token", "Go to the first token", "home", -(10**9))
_declare_move("last-token", "Go to the last token", "end", 10**9)


@group.command("next-unsure", "Go to the next token below 50%", "n", scope="inspector")
def next_unsure(screen: ChatScreen, _: str) -> None:
    _inspection(screen).move_to_unsure(1)
    screen.chat_log.reveal_cursor()


@group.command("previous-unsure", "Go to the previous token below 50%", "N", scope="inspector")
def previous_unsure(screen: ChatScreen, _: str) -> None:
    _inspection(screen).move_to_unsure(-1)
    screen.chat_log.reveal_cursor()


@group.command("previous-candidate", "Choose a likelier alternative", "up", scope="inspector")
def previous_candidate(screen: ChatScreen, _: str) -> None:
    screen.alternatives.choose(-1, relative=True)


@group.command("next-candidate", "Choose a less likely alternative", "down", scope="inspector")
def next_candidate(screen: ChatScreen, _: str) -> None:
    screen.alternatives.choose(1, relative=True)


@group.command("candidate")
def click_candidate(screen: ChatScreen, index: str) -> None:
    before = screen.alternatives.chosen
    screen.alternatives.choose(int(index))
    if screen.alternatives.chosen == before:
        branch_here(screen, "")


@group.command("branch-here", "Go on from the chosen alternative, as a branch", "enter", scope="inspector")
def branch_here(screen: ChatScreen, _: str) -> None:
    session, inspection, chosen = screen.session, _inspection(screen), screen.alternatives.chosen
    message = inspection.message
    if chosen is None or message.generation is None:
        raise Unavailable("The model did not draw this token, so it has no alternatives.")
    if session.slot.name != message.generation.model:
        raise Unavailable(f"These are tokens of {formatting.speaker(message)}. Load that model to go on from one.")
    swapped = DrawnToken(chosen.id, chosen.text, chosen.logprob, inspection.token.candidates)
    start = [*inspection.tokens[: inspection.position], swapped]
    screen.write()
    session.answer(message.parent, lambda: start)
