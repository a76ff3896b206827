"""The chats that are out of view with a reply that runs, or that ended unseen, or with an open sweep."""

from collections.abc import Iterator
from typing import Literal

from chatui.app.safe_text import one_line
from chatui.app.session.conversation import Conversation
from chatui.app.session.notes import Notes
from chatui.engines.worker import Worker

State = Literal["replying", "finished", "stopped", "failed", "sweep open"]
_TITLE_LENGTH = 28


class Background:
    def __init__(self, worker: Worker, notes: Notes) -> None:
        """`notes` are those in view."""
        self._worker, self._notes = worker, notes
        self._conversations: dict[str, Conversation] = {}
        self.states: dict[str, State] = {}
        """By chat id."""
        self.news = ""
        """What ended last, until the screen has told of it."""

    def __iter__(self) -> Iterator[Conversation]:
        return iter(list(self._conversations.values()))

    def count(self, state: State) -> int:
        return list(self.states.values()).count(state)

    def add(self, conversation: Conversation) -> None:
        """Its errors and notices now wait until it is opened again."""
        chat_id = conversation.chat.id
        conversation.replies.notes = Notes()
        self._conversations[chat_id] = conversation
        self.states[chat_id] = "replying" if conversation.is_active else "sweep open"
        if not conversation.is_active:
            self._worker.keep_state(chat_id)

    def get(self, chat_id: str | None) -> Conversation | None:
        return self._conversations.get(chat_id or "")

    def remove(self, chat_id: str) -> None:
        self._conversations.pop(chat_id, None)
        self.states.pop(chat_id, None)

    def tick(self) -> None:
        for conversation in self:
            chat_id = conversation.chat.id
            if self.states[chat_id] == "replying":
                asked = _asking(conversation)
                conversation.tick()
                if _asking(conversation) not in (None, asked):
                    self.news = f"A tool call in “{one_line(conversation.chat.title, _TITLE_LENGTH)}” waits for you."
                if not conversation.is_active:
                    self._ended(conversation)
            elif self.states[chat_id] == "sweep open" and not conversation.replies.sweep:
                self.remove(chat_id)
                conversation.close()

    def _ended(self, conversation: Conversation) -> None:
        chat, replies = conversation.chat, conversation.replies
        if not chat.messages:  # Its only message was refused, so there is no chat to go back to.
            self.remove(chat.id)
            conversation.close()
            cause = " ".join(note.text for note in replies.notes if note.is_error)
            self._notes.fail(f"The message in your other chat was refused, and /new has it as its draft. {cause}")
            return
        state: State = "finished"
        if "error" in replies.endings:
            state = "failed"
        elif replies.endings <= {"cancelled"}:
            state = "stopped"
        self.states[chat.id] = state
        self.news = f"The {'sweep' if replies.sweep else 'reply'} in “{one_line(chat.title, _TITLE_LENGTH)}” {state}."
        conversation.outbox.keep()
        self._worker.keep_state(chat.id)


def _asking(conversation: Conversation) -> str | None:
    calls = conversation.replies.round
    return calls.asking.id if calls and calls.asking else None
