"""The saved chats, and a search through all of them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from textual import events
from textual.containers import Horizontal
from textual.widget import Widget

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.session.session import Session
from chatui.app.store.search import Hit, fold, matching_titles
from chatui.app.tui.dialogs.chat_preview import ChatPreview
from chatui.app.tui.toolkit.choice_list import Choice
from chatui.app.tui.toolkit.input_dialog import ConfirmDialog, TextDialog
from chatui.app.tui.toolkit.list_dialog import ListDialog
from chatui.app.tui.toolkit.rows import Span

_MOST_CHATS = 50
"""The search runs for every key, so it lists more chats only on request."""
_CHECK_EVERY_S = 0.5
_PREVIEW_FROM = 130
_NO_CHATS = "Chats are saved here as you write. /import brings those of other programs."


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
            hints=[
                ("enter", "open", "enter"),
                ("^p", "pin", "ctrl+p"),
                ("^r", "rename", "ctrl+r"),
                ("^d", "delete", "ctrl+d"),
            ],
        )
        self._preview = ChatPreview(session.store)
        self.list.on_redraw = self._show_preview
        self._session = session
        self._first_query = query
        self._unlimited_query: str | None = None
        self._read_titles()

    def body(self) -> Iterable[Widget]:
        self.set_class(self.app.size.width >= _PREVIEW_FROM, "wide")  # Else the first frame would lack the preview.
        field, choices = super().body()
        return field, Horizontal(choices, self._preview, id="columns")

    def on_resize(self, event: events.Resize) -> None:
        self.set_class(event.size.width >= _PREVIEW_FROM, "wide")

    def _show_preview(self) -> None:
        link = self.list.current.value if self.list.current else _SHOW_ALL
        self._preview.show(link.chat_id, link.message_id)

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
        store = self._session.store
        self._pinned = set(store.preferences.pinned())
        self._chats = sorted(store.chats(), key=lambda chat: chat.id not in self._pinned)
        self._label_titles()
        self._folded_titles = [fold(choice.label) for choice in self._titles]

    def _label_titles(self) -> None:
        self._states, period_of = self._present_states(), formatting.periods()
        self._titles = [
            Choice(
                ChatLink(chat.id, chat.title),
                one_line(chat.title) or "Untitled",
                " · ".join(filter(None, [self._states.get(chat.id), formatting.age(chat.updated)])),
                "Pinned" if chat.id in self._pinned else period_of(chat.updated),
            )
            for chat in self._chats
        ]

    def find(self, query: str) -> Sequence[Choice[ChatLink]]:
        self.list.empty = f"No chat matches “{one_line(query, 40)}”." if query.strip() else _NO_CHATS
        if not query.strip():
            return self._titles
        titles = [self._titles[index] for index in matching_titles(query, self._folded_titles)]
        most = None if query == self._unlimited_query else _MOST_CHATS
        hits, is_cut = self._session.store.search(query, most)
        choices = [*(replace(choice, group="Titles") for choice in titles[:most]), *map(_hit_choice, hits)]
        if is_cut or len(titles[:most]) < len(titles):
            listed = len({hit.chat_id for hit in hits}) if is_cut else most
            choices.insert(0, Choice(_SHOW_ALL, f"More than {listed} chats match. Show them all"))
        return choices

    def choose(self, link: ChatLink) -> None:
        if link is _SHOW_ALL:
            self._unlimited_query = self.field.value
            self.refill()
        else:
            super().choose(link)

    def take_action(self, action: str) -> bool:
        if (
            action not in ("ctrl+p", "ctrl+r", "ctrl+d")
            or not self.list.current
            or self.list.current.value is _SHOW_ALL
        ):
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

        if action == "ctrl+p":
            self._session.store.preferences.toggle_pin(link.chat_id)
            self._read_titles()
            choices = self.find(self.field.value)
            self.list.show(choices, next((at for at, one in enumerate(choices) if one.value == link), 0))
        elif action == "ctrl+r":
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
        detail = f"{detail} · system prompt"
    elif hit.has_more:
        detail = f"{detail} · and more"
    return Choice(link, one_line(hit.title), detail, "Messages", excerpt)
