"""Adds exported chats to the store. One that is there already gets only the messages that it lacks."""

from dataclasses import dataclass, field
from pathlib import Path

from chatui.app import formatting
from chatui.app.importing.builder import EmptyChat
from chatui.app.importing.entries import NotAChat, entries_in
from chatui.app.importing.files import files_in, holds_files
from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Monitor, Progress

_CHATS_PER_TRANSACTION = 100
_CAUSES_SHOWN = 3


@dataclass
class Imported:
    ids: list[str] = field(default_factory=list)
    """Of every chat that was read, also of those that were there already."""
    new: int = 0
    extended: int = 0
    empty: int = 0
    skipped: list[str] = field(default_factory=list)
    """Where each entry is that could not be read, and why."""

    def __str__(self) -> str:
        sentences = [f"Imported {formatting.count(self.new, 'chat')}."]
        if self.extended:
            sentences.append(f"{self.extended:,} got new messages.")
        if known := len(self.ids) - self.new - self.extended:
            sentences.append(f"{known:,} {'was' if known == 1 else 'were'} here already.")
        if self.empty:
            sentences.append(f"Left out {formatting.count(self.empty, 'empty chat')}.")
        if self.skipped:
            more = "; …" if len(self.skipped) > _CAUSES_SHOWN else "."
            causes = "; ".join(self.skipped[:_CAUSES_SHOWN])
            sentences.append(f"Skipped {len(self.skipped):,} that could not be read: {causes}{more}")
        return " ".join(sentences)


def import_chats(store: Store, path: Path, monitor: Monitor | None = None) -> Imported:
    """Raises `ChatuiError` if no chat can be read. After a cancel, the same import goes on where this one stopped."""
    monitor, imported = monitor or Monitor(), Imported()
    chats: list[Chat] = []
    is_one_file = not holds_files(path)
    for name, read in files_in(path):
        monitor.report(Progress(f"Reading the chats ({len(chats):,} so far)" if chats else "Reading the chats"))
        try:
            text = read()
        except ChatuiError as error:
            if is_one_file:
                raise
            imported.skipped.append(str(error).rstrip("."))
        else:
            chats += _read_chats(name, text, imported, monitor, may_hold_none=not is_one_file)
    if not chats:
        cause = f"{path}: it holds no {'messages' if imported.empty else 'chats'}"
        raise ChatuiError(f"Cannot import {imported.skipped[0] if imported.skipped else cause}.")
    chats.sort(key=lambda chat: chat.updated)  # The search lists the messages that were saved last first.
    for start in range(0, len(chats), _CHATS_PER_TRANSACTION):
        monitor.report(Progress("Importing", start, len(chats)))
        batch = chats[start : start + _CHATS_PER_TRANSACTION]
        outcomes = store.merge(batch)
        for chat, outcome in zip(batch, outcomes, strict=True):
            if chat.was_pinned and outcome == "new":
                store.preferences.toggle_pin(chat.id)
        imported.ids += [chat.id for chat in batch]
        imported.new += outcomes.count("new")
        imported.extended += outcomes.count("extended")
    return imported


def _read_chats(name: str, text: str, imported: Imported, monitor: Monitor, *, may_hold_none: bool) -> list[Chat]:
    try:
        entries = entries_in(text) if not (may_hold_none and text.strip() == "[]") else []
    except ChatuiError as error:
        imported.skipped.append(f"{name}: {error}")
        return []
    chats, causes, others = [], [], 0
    for number, entry in enumerate(entries):
        if len(entries) > 1:
            monitor.report(Progress("Reading the chats", number, len(entries)))
        try:
            chats.append(entry())
        except EmptyChat:
            imported.empty += 1
        except ChatuiError as error:
            others += isinstance(error, NotAChat)
            causes.append(f"{name}, entry {number + 1}: {error}" if len(entries) > 1 else f"{name}: {error}")
    if not (may_hold_none and others == len(entries)):
        imported.skipped += causes
    return chats
