"""Titles that the model writes while nothing else needs it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from chatui.app.safe_text import one_line
from chatui.app.store import Store
from chatui.app.store.chat import TITLE_LENGTH, Chat
from chatui.app.store.database import StoreError
from chatui.engines.core.events import Reply
from chatui.engines.core.messages import ONE_OFF, Control, Message, Request
from chatui.engines.core.model import Ability, Model
from chatui.engines.core.options import Sampling
from chatui.engines.worker import Failed, Job, Worker

_QUESTION = "{}\n\n---\nWrite a title of two to six words for the message above. Do not answer it. Give only the title."
_CHARACTERS_READ = 600
_SAMPLING = Sampling(temperature=0, max_tokens=32)
_ROOM_TOKENS = 512  # With less of the context free, the chat's own KV cache could have to make way.
_MOST_WORDS = 9
_AROUND_A_TITLE = re.compile(r"""^[\s#*"“']*(title\**:[\s*"“']*)?|[\s*"”'.]*$""", re.IGNORECASE)


@dataclass
class _Writing:
    chat: Chat
    job: Job
    control: Control


class Titles:
    def __init__(self, store: Store, worker: Worker) -> None:
        self._store, self._worker = store, worker
        self._tried: set[str] = set()
        self.writing: _Writing | None = None

    def next_chat(self, chats: Iterable[Chat], model: Model | None) -> Chat | None:
        """An engine that holds one sequence would lose the chat's, and a server may charge for it."""
        if not (model and Ability.LOCAL in model.abilities and Ability.BATCH in model.abilities):
            return None
        untitled = (chat for chat in chats if chat.id not in self._tried and chat.has_first_words_as_title)
        return next((chat for chat in untitled if not chat.is_temporary and _has_room(chat, model)), None)

    def start(self, chat: Chat, template: str | None) -> None:
        first = chat.branch()[0]
        text = " ".join([*(one.name for one in first.attachments[:3]), first.content])[:_CHARACTERS_READ]
        request = Request(messages=(Message("user", _QUESTION.format(text)),), thinking=False, template=template)
        control = Control(_SAMPLING, end_thinking=True)
        self.writing = _Writing(chat, self._worker.generate(ONE_OFF, request, control), control)

    def cancel(self) -> None:
        """It is tried again at the next pause."""
        if self.writing:
            self.writing.control.cancelled, self.writing = True, None

    def tick(self) -> None:
        """After any failure, the chat's first words stay as its title."""
        if not (writing := self.writing):
            return
        for event in writing.job.drain():
            if isinstance(event, Reply | Failed):
                self.writing = None
                self._tried.add(writing.chat.id)
            if isinstance(event, Reply) and (title := _title_in(event)):
                with suppress(StoreError):
                    if self._store.replace_title(writing.chat, title):
                        writing.chat.title = title


def _has_room(chat: Chat, model: Model) -> bool:
    made = chat.messages[chat.current].generation if chat.current else None
    return made is not None and made.prompt_tokens + made.tokens + _ROOM_TOKENS <= model.info.context


def _title_in(reply: Reply) -> str:
    """Empty if the model answered the message instead."""
    title = _AROUND_A_TITLE.sub("", reply.text.strip())
    is_a_title = "\n" not in title and len(title) <= TITLE_LENGTH and len(title.split()) <= _MOST_WORDS
    return one_line(title) if is_a_title and reply.finish_reason == "stop" else ""
