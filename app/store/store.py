"""The saved chats. `save` raises if the write fails; `keep` holds the chat in memory and tries again."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple, Self
from weakref import WeakSet

from chatui.app.store import queries, search
from chatui.app.store.backlog import Backlog, Write
from chatui.app.store.chat import LATEST, Chat
from chatui.app.store.database import Database, StoreError
from chatui.app.store.drafts import Draft, delete_drafts
from chatui.app.store.preferences import Preferences
from chatui.app.store.queries import ChatSummary
from chatui.app.store.records import ChatMessage, SampledToken
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import data_folder

FILE_NAME = "chats.db"


class _Unsaved(NamedTuple):
    chat: Chat
    changed: set[str]


class Store:
    def __init__(self, path: Path, on_notice: Callable[[str], None] | None = None) -> None:
        """Damage may be found, and repaired, at any moment. Without `on_notice`, the notice is added to `notices`."""
        self.notices: list[str] = []
        self._database = Database(path, on_notice or self.notices.append)
        self.backlog = Backlog(self._database)
        self.preferences = Preferences(self._database, self.backlog)
        self._unsaved: dict[str, _Unsaved] = {}
        self._drafts: WeakSet[Draft] = WeakSet()  # The backlog keeps an unsaved one alive.

    @classmethod
    def open(cls, on_notice: Callable[[str], None] | None = None) -> Self:
        return cls(data_folder() / FILE_NAME, on_notice)

    def close(self) -> None:
        self._database.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def chats(self) -> list[ChatSummary]:
        """Newest first."""
        saved = [summary for summary in self._database.read(queries.list_chats) if summary.id not in self._unsaved]
        unsaved = [ChatSummary(chat.id, chat.title, chat.updated) for chat, _ in self._unsaved.values()]
        return sorted(unsaved + saved, key=lambda summary: -summary.updated)

    def has(self, chat_id: str) -> bool:
        return self.is_unsaved(chat_id) or self._database.read(lambda db: queries.has_chat(db, chat_id))

    def is_unsaved(self, chat_id: str) -> bool:
        return chat_id in self._unsaved

    def load(self, chat_id: str) -> Chat:
        if chat_id == LATEST:
            if not (chats := self.chats()):
                raise ChatuiError("There are no saved chats yet. `chatui run --save` starts one.")
            chat_id = chats[0].id
        if self.is_unsaved(chat_id):
            return self._unsaved[chat_id].chat
        if chat := self._database.read(lambda db: queries.read_chat(db, chat_id)):
            return chat
        raise ChatuiError(f"There is no chat with the id {chat_id!r}. `chatui chats` lists the ids.")

    def save(self, chat: Chat, messages: Iterable[ChatMessage] = (), *, running: bool = False) -> None:
        """Save the chat's own fields and `messages` together. A `running` reply is indexed only once it has ended."""
        changed = {message.id for message in messages}
        self._database.write(lambda db: queries.write_chat(db, chat, changed, running))
        chat.stored_system = chat.system

    def merge(self, chats: Sequence[Chat]) -> list[queries.Merged]:
        """Save imported chats in one transaction."""
        return self._database.write(lambda db: [queries.merge_chat(db, chat) for chat in chats])

    def keep(self, chat: Chat, *messages: ChatMessage, running: bool = False) -> None:
        """Like `save`, but retried on failure. Meanwhile the chat is listed, searched and opened from memory."""

        def on_saved() -> None:
            chat.stored_system = chat.system
            del self._unsaved[chat.id]

        if chat.messages and not chat.is_temporary:
            changed = self._unsaved.setdefault(chat.id, _Unsaved(chat, set())).changed
            changed.update(message.id for message in messages)
            write = Write("a chat", lambda db: queries.write_chat(db, chat, changed, running), on_saved)
            self.backlog.submit(("chat", chat.id), write)

    def tokens(self, chat: Chat, message: ChatMessage) -> list[SampledToken]:
        owner = message.copy_of or message.id
        if owner not in chat.tokens:
            chat.tokens[owner] = self._database.read(lambda db: queries.read_tokens(db, chat.id, owner))
        return chat.tokens[owner]

    def draft(self, chat_id: str | None) -> Draft:
        """The draft of a saved chat, or with `None` of a new one."""
        draft = next((unsaved for unsaved in self.unsaved_drafts if unsaved.chat_id == chat_id), None)
        if draft is None:
            self._drafts.add(draft := Draft(self._database, self.backlog, chat_id))
        return draft

    @property
    def unsaved_drafts(self) -> list[Draft]:
        return [draft for draft in self._drafts if not draft.is_saved]

    def rename(self, chat_id: str, title: str) -> None:
        if not self._is_only_in_memory(chat_id):
            self._database.write(lambda db: queries.rename_chat(db, chat_id, title))
        if self.is_unsaved(chat_id):
            self._unsaved[chat_id].chat.title = title

    def replace_title(self, chat: Chat, title: str) -> bool:
        """False if the chat was renamed or deleted meanwhile, here or by another chatui."""
        return chat.has_first_words_as_title and self._database.write(lambda db: queries.replace_title(db, chat, title))

    def delete(self, chat_id: str) -> None:
        def delete_with_drafts(connection: Connection) -> None:
            queries.delete_chat(connection, chat_id)
            delete_drafts(connection, chat_id)

        if not self._is_only_in_memory(chat_id):
            self._database.write(delete_with_drafts)
        self._forget_unsaved(chat_id)
        if chat_id in self.preferences.pinned():
            self.preferences.toggle_pin(chat_id)
        for draft in self._drafts:
            if draft.chat_id == chat_id:
                draft.discard()

    def take_back(self, chat: Chat, message: ChatMessage) -> None:
        """Forget a message that the model refused, and the chat too if that was all of it."""
        chat.remove(message)
        if not chat.messages:
            chat.title = ""
            self._forget_unsaved(chat.id)
        self.backlog.submit(("take back", message.id), Write("", lambda db: queries.take_back(db, chat.id, message)))

    def recent_prompts(self, limit: int = 200) -> list[str]:
        """What the user sent lately, newest first and without repeats."""
        messages = self._database.read(lambda db: queries.latest_messages(db, 2 * limit))
        return list(dict.fromkeys(sent.content for sent in messages if sent.role == "user" and not sent.copy_of))

    def search(self, query: str, max_chats: int | None = None) -> search.SearchResult:
        if self._database.read(queries.has_unindexed):
            with suppress(StoreError):  # Unindexed messages are still found, more slowly.
                self._database.write(queries.index_pending)
        unsaved = [chat for chat, _ in self._unsaved.values()]
        return self._database.read(lambda db: search.find(db, query, max_chats, unsaved))

    @property
    def unwritable(self) -> str:
        """Why the file could not be opened for writing, if so."""
        return self._database.unwritable

    def _is_only_in_memory(self, chat_id: str) -> bool:
        return self.is_unsaved(chat_id) and self._unsaved[chat_id].chat.stored_system is None

    def _forget_unsaved(self, chat_id: str) -> None:
        self._unsaved.pop(chat_id, None)
        self.backlog.drop(("chat", chat_id))
