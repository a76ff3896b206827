"""A conversation as a tree of messages, of which one branch is in view."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from chatui.app.safe_text import one_line
from chatui.app.store.records import ChatMessage, Generation, SampledToken
from chatui.engines.core.messages import Message, Request

TITLE_LENGTH = 60
LATEST = "last"
"""In place of an id, it means the chat that changed last."""


def new_chat_id() -> str:
    return secrets.token_hex(4)


def with_parents_first(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Sort the messages topologically. One whose parent is lost becomes a child of the message before it."""
    by_id: dict[str | None, ChatMessage] = {message.id: message for message in messages}
    placed: dict[str | None, ChatMessage] = {}
    for message in messages:
        ancestors: dict[str | None, ChatMessage] = {}
        ancestor_id: str | None = message.id
        while ancestor_id in by_id and ancestor_id not in placed and ancestor_id not in ancestors:
            ancestors[ancestor_id] = by_id[ancestor_id]
            ancestor_id = ancestors[ancestor_id].parent
        for one in reversed(ancestors.values()):
            if one.parent is not None and one.parent not in placed:
                one.parent = next(reversed(placed), None)
            placed[one.id] = one
    return list(placed.values())


def summary_start(branch: Sequence[ChatMessage]) -> int:
    """Where the model begins to read: at the request for the latest summary that was finished."""
    for index in range(len(branch) - 2, 0, -1):
        if branch[index].asks_for_summary:
            reply = branch[index + 1]
            if reply.role == "assistant" and reply.content and reply.generation and reply.generation.ending == "stop":
                return index
    return 0


def latest_generation(branch: Sequence[ChatMessage]) -> Generation | None:
    """Of the last reply near the end whose prompt has been read."""
    generations = (message.generation for message in reversed(branch[-3:]))
    return next((generation for generation in generations if generation and generation.prompt_tokens), None)


def tokens_in_context(branch: Sequence[ChatMessage]) -> int:
    """As the latest reply left it. Of a summary, only its own tokens go on."""
    if not (latest := latest_generation(branch)):
        return 0
    if summary_start(branch[-3:]):
        return latest.tokens - latest.reasoning_tokens
    return latest.prompt_tokens + latest.tokens


def for_model(branch: Sequence[ChatMessage]) -> list[Message]:
    return [part for message in branch[summary_start(branch) :] for part in message.for_model()]


@dataclass(eq=False, kw_only=True)
class Chat:
    id: str = field(default_factory=new_chat_id)
    title: str = ""
    system: str = ""
    created: float = field(default_factory=time.time)
    updated: float = field(default_factory=time.time)
    current: str | None = None
    """The last message of the branch in view."""
    is_temporary: bool = False
    """It is never written to the store."""
    was_pinned: bool = False
    """In the program that it is imported from. The store keeps its own pins with the preferences."""
    served: Request | None = None
    """What a client of the server asked, if the chat was made from that."""
    messages: dict[str, ChatMessage] = field(default_factory=dict, init=False)
    """Every message by its id, parents before their children."""
    tokens: dict[str, list[SampledToken]] = field(default_factory=dict, init=False)
    """The tokens of those replies that were made or inspected since the chat was opened."""
    stored_system: str | None = field(default=None, init=False)
    """The system prompt as this chatui last read or wrote it; `None` until the chat is in the store."""
    _children: defaultdict[str | None, list[ChatMessage]] = field(default_factory=lambda: defaultdict(list), init=False)
    _last_visited: dict[str | None, ChatMessage] = field(default_factory=dict, init=False)

    def extend(self, messages: Iterable[ChatMessage]) -> None:
        for message in messages:
            self.messages[message.id] = message
            self._children[message.parent].append(message)

    def add(self, message: ChatMessage) -> ChatMessage:
        """Add a message under its parent, and bring it into view."""
        self.extend([message])
        self.current = message.id
        self.updated = max(self.updated, message.created)
        self.title = self.title or one_line(message.content, TITLE_LENGTH)
        return message

    def remove(self, leaf: ChatMessage) -> None:
        del self.messages[leaf.id]
        self._children[leaf.parent].remove(leaf)
        self._last_visited.pop(leaf.parent, None)
        if self.current == leaf.id:
            self.current = leaf.parent

    def children(self, message_id: str | None) -> list[ChatMessage]:
        return self._children.get(message_id, [])

    def path_to(self, message_id: str | None) -> list[ChatMessage]:
        path = []
        while message_id is not None:
            path.append(self.messages[message_id])
            message_id = path[-1].parent
        return path[::-1]

    def branch(self) -> list[ChatMessage]:
        return self.path_to(self.current)

    @property
    def model(self) -> str | None:
        """That of the latest reply in view, unless another program's export named it."""
        made = next((message.generation for message in reversed(self.branch()) if message.generation), None)
        return made.model if made and made.settings else None

    @property
    def has_first_words_as_title(self) -> bool:
        return any(self.title == one_line(first.content, TITLE_LENGTH) for first in self.children(None))

    def show(self, message: ChatMessage) -> None:
        """Bring into view a branch through `message`: the one last seen, or else the newest."""
        self._last_visited.update((seen.parent, seen) for seen in self.branch())
        while children := self.children(message.id):
            message = self._last_visited.get(message.id, children[-1])
        self.current = message.id
