"""The saved chats, and a search through all of them."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from chatui.app import wording
from chatui.app.dialogs.asking import Question, TextDialog
from chatui.app.dialogs.choosing import ListDialog
from chatui.app.drawing.rows import Span
from chatui.app.safe_text import one_line, visible
from chatui.app.session.session import Session
from chatui.app.store.search import Hit, fold
from chatui.app.widgets.choices import Choice
from chatui.engines.errors import ChatuiError

_MOST_TITLES = 20


class Target(NamedTuple):
    chat_id: str
    title: str
    message_id: str | None = None
    match: str = ""


def rename(session: Session, chat_id: str, title: str) -> None:
    if not (title := one_line(title)):
        raise ChatuiError("A title cannot be empty.")
    session.store.rename(chat_id, title)
    if session.chat.id == chat_id:
        session.chat.title = title


class ChatList(ListDialog[Target]):
    def __init__(self, session: Session, on_choose: Callable[[Target], None], query: str = "") -> None:
        super().__init__(
            "Chats",
            on_choose,
            placeholder="Search all chats",
            empty="No chat to show. Chats are saved here as you write.",
            hints=[("enter", "open", "enter"), ("^r", "rename", "ctrl+r"), ("^d", "delete", "ctrl+d")],
        )
        self._session = session
        self._asked = query
        self._read_titles()

    def on_mount(self) -> None:
        self.take_paste(self._asked)

    def _read_titles(self) -> None:
        self._titles = [
            Choice(Target(chat.id, chat.title), one_line(chat.title) or "Untitled", wording.age(chat.updated))
            for chat in self._session.store.chats()
        ]
        self._folded = [fold(choice.label) for choice in self._titles]

    def find(self, query: str) -> Sequence[Choice[Target]]:
        if not (words := fold(query).split()):
            return self._titles
        pairs = zip(self._titles, self._folded, strict=True)
        titles = [choice for choice, folded in pairs if all(word in folded for word in words)][:_MOST_TITLES]
        return [
            *(Choice(choice.value, choice.label, choice.detail, "Titles") for choice in titles),
            *map(_found, self._session.store.search(query)),
        ]

    def take_action(self, action: str) -> bool:
        if action not in ("ctrl+r", "ctrl+d") or not self.list.current:
            return super().take_action(action)
        target = self.list.current.value

        def retitle(title: str) -> None:
            rename(self._session, target.chat_id, title)
            self._changed()

        def delete() -> None:
            try:
                self._session.delete_chat(target.chat_id)
            finally:
                self._changed()

        if action == "ctrl+r":
            self.app.push_screen(TextDialog("Rename the chat", target.title, retitle, replacing=True))
        else:
            text = f"“{one_line(target.title)}” and all its branches will be erased for good."
            self.app.push_screen(Question("Delete the chat?", text, "delete", delete))
        return True

    def _changed(self) -> None:
        self._read_titles()
        self.refill()


def _found(hit: Hit) -> Choice[Target]:
    before, match, after = (re.sub(r"\s+", " ", visible(part)) for part in hit[-3:])
    excerpt = Span(before.lstrip(), "muted"), Span(match, "accent bold"), Span(after, "muted")
    target = Target(hit.chat_id, hit.title, hit.message_id, hit.match)
    return Choice(target, one_line(hit.title), wording.age(hit.updated), "Messages", excerpt)
