"""One file as an attachment: text, a document's text, or a picture."""

import base64
import os
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

from chatui.app.attachments import document_reader
from chatui.app.store.records import Attachment
from chatui.engines.core import pictures
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import file_stamp, opened_within, read_text

MAX_TEXT_BYTES = 2_000_000
MAX_DOCUMENT_BYTES = 100_000_000
DOCUMENT_TIMEOUT_S = 20
DOCUMENT_SUFFIXES = (".pdf", ".docx")


def is_plain(path: Path) -> bool:
    return path.suffix.lower() not in (*DOCUMENT_SUFFIXES, *pictures.SUFFIXES)


def read_file(name: str, path: Path) -> Attachment:
    if is_plain(path):
        return Attachment(name, read_text(path, MAX_TEXT_BYTES))
    try:
        stamp = file_stamp(path)
    except OSError as error:
        raise ChatuiError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    if isinstance(converted := _converted(name, path, stamp), str):
        raise ChatuiError(converted)
    return converted


@lru_cache(64)
def _converted(name: str, path: Path, stamp: object) -> Attachment | str:
    """Or its refusal. The composer asks again after every key, and once more to send."""
    try:
        if path.suffix.lower() in DOCUMENT_SUFFIXES:
            return Attachment(name, _document_text(path))
        return Attachment(name, "", picture=base64.b64encode(pictures.Picture.read(path).data).decode())
    except ChatuiError as error:
        return str(error)


def _document_text(path: Path) -> str:
    command = [sys.executable, "-P", document_reader.__file__, os.fspath(path.absolute())]
    try:
        with opened_within(path, MAX_DOCUMENT_BYTES):
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=DOCUMENT_TIMEOUT_S, check=False
            )
    except subprocess.TimeoutExpired:
        raise ChatuiError(f"{path} was not read in {DOCUMENT_TIMEOUT_S} seconds. Attach a part of it.") from None
    if done.returncode == document_reader.REFUSED:
        raise ChatuiError(f"{path} {done.stdout.decode()}.")
    if done.returncode:
        raise ChatuiError(f"{path} is damaged, or is not what its name says. Save it again.")
    return done.stdout.decode()
