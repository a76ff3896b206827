"""Builds a `Chat` from another program's messages. Ids are hashes of that program's, so a second import finds them."""

import hashlib
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from chatui.app.safe_text import one_line
from chatui.app.store.chat import Chat
from chatui.app.store.records import Attachment, Call, ChatMessage, Generation, Outcome
from chatui.engines.core.errors import ChatuiError

Moment = float | str | None
"""Seconds or milliseconds since 1970, or ISO 8601."""
_LATEST_SECONDS = 1e11
_LEFT_BEHIND = "(This file was not imported.)"
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_PNG_OR_JPEG = re.compile(r"data:image/\w+;base64,((?:iVBORw0KGgo|/9j/)[A-Za-z0-9+/=]+)")


class EmptyChat(ChatuiError):
    """Exports list chats that were never begun, and Claude's has deleted ones with every message blank."""


class Text(NamedTuple):
    text: str


class Reasoning(NamedTuple):
    text: str


class Result(NamedTuple):
    text: str
    call_id: str | None = None
    outcome: Outcome = "done"
    tool: str = "tool"


Part = Text | Reasoning | Call | Result


def digest(*parts: object, length: int = 16) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:length]


def seconds(moment: Moment) -> float | None:
    """None if it is missing or absurd, which is no reason to lose a chat."""
    if isinstance(moment, str):
        with suppress(ValueError, OverflowError):
            parsed = datetime.fromisoformat(moment)
            return seconds(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp())
    elif moment and 0 < moment < 1000 * _LATEST_SECONDS:
        return moment if moment < _LATEST_SECONDS else moment / 1000
    return None


def call(call_id: object, name: str, arguments: Any) -> Call:
    """Some programs keep the arguments as JSON, some as JSON of that, and ChatGPT's code is plain text."""
    with suppress(msgspec.DecodeError):
        while isinstance(arguments, str) and arguments:
            arguments = msgspec.json.decode(arguments)
    if not isinstance(arguments, dict):
        arguments = {} if arguments in (None, "") else {"input": arguments}
    return Call(id=str(call_id or ""), name=name, arguments=arguments)


def text_of(content: Any) -> str:
    """Of a tool's result: a text, a list of parts, or any JSON."""
    if isinstance(content, list):
        return "\n".join(map(text_of, content))
    if isinstance(content, dict) and isinstance(content.get("text"), str):
        return str(content["text"])
    if isinstance(content, dict) and content.get("type") in ("image", "input_image"):
        return "(A picture was not imported.)"
    return content if isinstance(content, str) else "" if content is None else msgspec.json.encode(content).decode()


def picture(url: str, name: str = "picture") -> Attachment:
    found = _PNG_OR_JPEG.fullmatch(url)
    return Attachment(name, "", picture=found[1]) if found else left_behind(name)


def left_behind(name: str) -> Attachment:
    return Attachment(name, _LEFT_BEHIND)


class ChatBuilder:
    def __init__(self, key: object, title: str | None = "", created: Moment = None, updated: Moment = None) -> None:
        """`key` names the program and the chat."""
        self._began, self._ended = seconds(created), seconds(updated)
        start = self._began or self._ended or time.time()
        self.chat = Chat(id=digest(key, length=12), title=one_line(title or ""), created=start, updated=0)

    def add_system(self, text: str | None) -> None:
        if text and text not in self.chat.system:
            self.chat.system = f"{self.chat.system}\n\n{text}" if self.chat.system else text

    def add_prompt(
        self, key: object, parent: str | None, text: str, created: Moment = None, files: Iterable[Attachment] = ()
    ) -> str:
        message = ChatMessage(id=digest(key), parent=parent, role="user", content=text, attachments=tuple(files))
        return self._add(message, created).id

    def add_reply(
        self, key: object, parent: str | None, parts: Sequence[Part], created: Moment = None, model: str | None = None
    ) -> str | None:
        """Returns the id of its last message: what follows a tool's result is a message of its own."""
        message = None
        for number, part in enumerate(_with_reasoning_apart(parts)):
            if isinstance(part, Result) and self.add_result(parent, part):
                continue
            if message is None or any(one.outcome != "not run" for one in message.calls):
                generation = Generation(model=model, ending="stop") if model else None
                message = ChatMessage(id=digest(key, number), parent=parent, role="assistant", generation=generation)
                parent = self._add(message, created).id
            if isinstance(part, Text):
                message.content = _appended(message.content, part.text)
            elif isinstance(part, Reasoning):
                message.reasoning = _appended(message.reasoning, part.text)
            else:
                made = part if isinstance(part, Call) else call(part.call_id, part.tool, None)
                made.id = made.id or digest(key, number, length=9)
                message.tool_calls = [*message.calls, made]
                if isinstance(part, Result):  # Its call is not in the export.
                    self.add_result(parent, part)
        return parent

    def add_result(self, message_id: str | None, result: Result) -> bool:
        """False if the message has no call that waits for it."""
        calls = self.chat.messages[message_id].calls if message_id else []
        for one in calls:
            if one.outcome == "not run" and result.call_id in (None, "", one.id):
                one.outcome, one.result = result.outcome, result.text
                return True
        return False

    def finish(self, current: str | None = None, *, pinned: bool = False) -> Chat:
        chat = self.chat
        if all(map(_is_blank, chat.messages.values())):
            raise EmptyChat("it holds no messages")
        chat.current, chat.was_pinned = current or chat.current, pinned
        chat.created = self._began or next(iter(chat.messages.values())).created
        chat.updated = self._ended or chat.updated
        return chat

    def _add(self, message: ChatMessage, created: Moment) -> ChatMessage:
        if message.id in self.chat.messages:
            raise ChatuiError("one of its messages is there twice")
        earlier = self.chat.messages[message.parent].created if message.parent else self.chat.created
        message.created = seconds(created) or earlier
        return self.chat.add(message)


def parents_first(parents: dict[str, str | None]) -> Iterator[str]:
    """The keys of a tree. One whose parent is missing is a root."""
    children: dict[str | None, list[str]] = {}
    for key, parent in parents.items():
        children.setdefault(parent if parent in parents else None, []).append(key)
    waiting = children.pop(None, [])[::-1]
    while waiting:
        yield (key := waiting.pop())
        waiting += children.pop(key, [])[::-1]
    if children:
        raise ChatuiError("its messages answer each other in a circle")


def _is_blank(message: ChatMessage) -> bool:
    has_a_file = any(file.picture or file.text not in ("", _LEFT_BEHIND) for file in message.attachments)
    return not (message.content.strip() or message.reasoning or message.calls or has_a_file)


def _with_reasoning_apart(parts: Sequence[Part]) -> Iterator[Part]:
    for part in parts:
        if isinstance(part, Text) and (block := _THINK_BLOCK.match(part.text)):
            yield Reasoning(block[1].strip())
            part = Text(part.text[block.end() :])
        if not isinstance(part, Text | Reasoning) or part.text:
            yield part


def _appended(text: str, more: str) -> str:
    return f"{text}\n\n{more}" if text else more
