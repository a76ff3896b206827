"""Writing a transcript to a file, or all of them to a folder or a zip."""

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.app.store.database import StoreError
from chatui.app.transcripts import json_format, markdown_format
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import replacing
from chatui.engines.core.progress import Monitor, Progress

FORMATS = {"md": "Markdown", "html": "HTML", "json": "JSON"}
_SUFFIXES = {".md": "md", ".markdown": "md", ".html": "html", ".htm": "html", ".json": "json"}


class FileExists(ChatuiError):
    pass


def format_of(path: Path) -> str | None:
    return _SUFFIXES.get(path.suffix.lower())


def file_stem(chat: Chat) -> str:
    """A name made of the title's letters and digits alone, so that no title can point to another folder."""
    return "-".join(re.findall(r"[^\W_]+", chat.title.lower()))[:48].rstrip("-") or f"chat-{chat.id}"


def transcript(store: Store, chat: Chat, format_name: str) -> str:
    if format_name == "md":
        return markdown_format.write(chat)
    if format_name == "html":
        from chatui.app.transcripts import html_format

        return html_format.write(chat)
    for message in chat.messages.values():
        with suppress(StoreError):  # A chat must still be exportable when the store has failed.
            store.tokens(chat, message)
    return json_format.write(chat, {key: chat.tokens[key] for key in chat.messages if chat.tokens.get(key)})


def write_file(path: Path, text: str, *, overwrite: bool) -> None:
    """The file appears whole or not at all, and only its owner can read it."""
    if not overwrite and os.path.lexists(path):
        raise FileExists(f"{path} exists already. Choose another name, or pass --force to replace it.")
    try:
        if path.exists() and not path.is_file():  # A device or a pipe is written to, never replaced.
            path.write_text(text, encoding="utf-8")
            return
        with replacing(path.resolve()) as file:
            file.write(text.encode())
    except OSError as error:
        raise ChatuiError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


def export_all(store: Store, path: Path, format_name: str, monitor: Monitor, *, overwrite: bool) -> int:
    """A file for each chat, in a folder or in a `.zip`. Returns how many there are."""
    summaries = store.chats()

    def files() -> Iterator[tuple[str, str]]:
        for done, summary in enumerate(summaries):
            monitor.report(Progress("Exporting", done, len(summaries)))
            chat = store.load(summary.id)
            yield f"{file_stem(chat)}-{chat.id}.{format_name}", transcript(store, chat, format_name)

    try:
        if not overwrite and os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
            raise FileExists(f"{path} exists already. Choose another name, or pass --force to write there.")
        if path.suffix.lower() == ".zip":
            with replacing(path.resolve()) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
                for name, text in files():
                    archive.writestr(name, text)
        else:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name, text in files():
                write_file(path / name, text, overwrite=True)
    except OSError as error:
        raise ChatuiError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
    return len(summaries)
