"""The saved chats, and a search through all of them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.session.session import Session
from chatui.app.store.search import Hit, is_in_title
from chatui.app.tui.toolkit.choice_list import Choice
from chatui.app.tui.toolkit.input_dialog import ConfirmDialog, TextDialog
from chatui.app.tui.toolkit.list_dialog import ListDialog
from chatui.app.tui.toolkit.rows import Span

_MOST_CHATS = 100
"""The search runs for every key, so it lists more chats only on request."""
_CHECK_EVERY_S = 0.5


class ChatLink(NamedTuple):
    chat_id: str
    title: str
    message_id: str | None = None
    match: str = ""


_SHOW_ALL = ChatLink("", "")


class ChatList(ListDialog[ChatLink]):
    def __init__(self, session: Session, on_choose: Callable[[ChatLink], None], query: str = "") -> None:
        super().__init__(
            "Chats",
            on_choose,
            placeholder="Search all chats",
            empty="No chat to show. Chats are saved here as you write.",
            hints=[("enter", "open", "enter"), ("^r", "rename", "ctrl+r"), ("^d", "delete", "ctrl+d")],
        )
        self._session = session
        self._first_query = query
        self._unlimited_query: str | None = None
        self._read_titles()

    def on_mount(self) -> None:
        self.take_paste(self._first_query)
        if self._session.busy:
            self.set_interval(_CHECK_EVERY_S, self._follow_replies)

    def _present_states(self) -> dict[str, str]:
        session = self._session
        in_view = {session.chat.id: "replying"} if session.is_replying(session.chat.id) else {}
        return {**session.background.states, **in_view}

    def _follow_replies(self) -> None:
        """Only the states change. The order stays, so that the cursor stays on its chat."""
        if self._states != self._present_states():
            self._label_titles()
            if not self.field.value.strip():
                self.refill()

    def _read_titles(self) -> None:
        self._chats = self._session.store.chats()
        self._label_titles()

    def _label_titles(self) -> None:
        self._states = self._present_states()
        self._titles = [
            Choice(
                ChatLink(chat.id, chat.title),
                one_line(chat.title) or "Untitled",
                " · ".join(filter(None, [self._states.get(chat.id), formatting.age(chat.updated)])),
            )
            for chat in self._chats
        ]

    def find(self, query: str) -> Sequence[Choice[ChatLink]]:
        if not query.strip():
            return self._titles
        titles = [choice for choice in self._titles if is_in_title(query, choice.label)]
        most = None if query == self._unlimited_query else _MOST_CHATS
        hits, is_cut = self._session.store.search(query, most)
        choices = [*(replace(choice, group="Titles") for choice in titles[:most]), *map(_hit_choice, hits)]
        if is_cut or len(titles[:most]) < len(titles):
            choices.insert(0, Choice(_SHOW_ALL, f"More than {most} chats match. Show them all"))
        return choices

    def choose(self, link: ChatLink) -> None:
        if link is _SHOW_ALL:
            self._unlimited_query = self.field.value
            self.refill()
        else:
            super().choose(link)

    def take_action(self, action: str) -> bool:
        if action not in ("ctrl+r", "ctrl+d") or not self.list.current or self.list.current.value is _SHOW_ALL:
            return super().take_action(action)
        link = self.list.current.value

        def retitle(title: str) -> None:
            self._session.rename_chat(link.chat_id, title)
            self._changed()

        def delete() -> None:
            try:
                self._session.delete_chat(link.chat_id)
            finally:
                self._changed()

        if action == "ctrl+r":
            self.app.push_screen(TextDialog("Rename the chat", link.title, retitle, replacing=True))
        else:
            text = f"“{one_line(link.title)}” and all its branches will be erased for good."
            if self._session.is_replying(link.chat_id):
                text += " Its running reply stops."
            self.app.push_screen(ConfirmDialog("Delete the chat?", text, "delete", delete))
        return True

    def _changed(self) -> None:
        self._read_titles()
        self.refill()


def _hit_choice(hit: Hit) -> Choice[ChatLink]:
    before, match, after = (re.sub(r"\s+", " ", part) for part in hit[-3:])
    excerpt = Span(before.lstrip(), "muted"), Span(match, "accent bold"), Span(after, "muted")
    link = ChatLink(hit.chat_id, hit.title, hit.message_id, hit.match)
    detail = formatting.age(hit.updated)
    if hit.message_id is None:
        detail = f"system prompt · {detail}"
    elif hit.has_more:
        detail = f"and older matches · {detail}"
    return Choice(link, one_line(hit.title), detail, "Messages", excerpt)
