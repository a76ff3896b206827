"""Saving that never stops the conversation: what the store refuses is tried again with the next save."""

from chatui.app.session.notes import Notes
from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.app.store.database import StoreError
from chatui.app.store.records import ChatMessage


class Saver:
    def __init__(self, store: Store, notes: Notes) -> None:
        self._store = store
        self._notes = notes
        self.unsaved: dict[Chat, dict[str, ChatMessage]] = {}
        self._only_in_memory: set[str] = set()

    def is_at_risk(self, chat: Chat) -> bool:
        return chat in self.unsaved or chat.id in self._only_in_memory

    @property
    def has_chats_at_risk(self) -> bool:
        return bool(self.unsaved or self._only_in_memory)

    def save(self, chat: Chat, *messages: ChatMessage, running: bool = False) -> None:
        if chat.messages:
            self.unsaved.setdefault(chat, {}).update((message.id, message) for message in messages)
        for waiting, changed in list(self.unsaved.items()):
            try:
                kept = [message for message in changed.values() if message.id in waiting.messages]
                self._store.save(waiting, kept, running=running)
            except StoreError as error:
                self._notes.fail(f"This chat is not saved; it stays here and can be exported. {error}")
                return
            del self.unsaved[waiting]
            if self._store.is_temporary:
                self._only_in_memory.add(waiting.id)

    def try_again(self, chat: Chat) -> None:
        if self.unsaved:
            self.save(chat)

    def delete(self, chat_id: str) -> None:
        self.unsaved = {chat: changed for chat, changed in self.unsaved.items() if chat.id != chat_id}
        self._store.delete(chat_id)
        self._only_in_memory.discard(chat_id)

    def take_back(self, chat: Chat, message: ChatMessage) -> None:
        """Forget a message that the model refused, and the chat too if that was all of it."""
        chat.remove(message)
        try:
            if chat.messages:
                self._store.delete_message(chat, message)
            else:
                chat.title = ""
                self.delete(chat.id)
        except StoreError as error:
            self._notes.fail(str(error))
