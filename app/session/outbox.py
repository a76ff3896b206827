"""What one chat has not sent yet: its draft, and the messages that wait their turn."""

from typing import NamedTuple

from chatui.app.session.attachments import Outgoing
from chatui.app.session.sweep import Variant
from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.app.store.drafts import joined


class Queued(NamedTuple):
    outgoing: Outgoing
    variants: tuple[Variant, ...] = ()
    """With these, a sweep answers it."""


class Outbox:
    def __init__(self, store: Store, chat: Chat) -> None:
        self._chat = chat
        self._stored = store.draft(self._saved_id if chat.stored_system is None else chat.id)
        self.draft = self._stored.text
        self.queue: list[Queued] = []

    def keep(self) -> None:
        """Waiting messages are kept with the draft, and come back in it after a restart."""
        self._stored.keep(self._unsent(), self._saved_id)

    def recall_queue(self) -> None:
        """Put the waiting messages back into the draft."""
        self.draft = self._unsent()
        self.queue = []

    def take_back(self, text: str) -> None:
        self.draft = joined(text, self.draft)
        self.keep()

    def leave(self) -> None:
        self.keep()
        self._stored.leave()

    @property
    def _saved_id(self) -> str | None:
        return self._chat.id if self._chat.messages and not self._chat.is_temporary else None

    def _unsent(self) -> str:
        return joined(*(queued.outgoing.text for queued in self.queue), self.draft)
