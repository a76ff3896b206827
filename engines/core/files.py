"""Reading the small text files that people and models supply, and writing files atomically."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.units import sizes_apart

MAX_TEXT_BYTES = 100_000_000  # Three times the largest tokenizer.json in use.
PRIVATE = 0o600  # Permissions: the owner alone.
SHARED = 0o666  # Permissions: whatever the umask allows.
PARTIAL_SUFFIX = ".partial"
_SNIFFED_BYTES = 512
_TEXT_ENDINGS = (".json", ".txt", ".jinja", ".toml", ".yaml", ".yml")
_WEB_PAGE = "a web page, not the file itself. Download it again from the link with /resolve/ in it, not /blob/"
_POINTERS_AND_PAGES = {
    "version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository",
    "/annex/objects/": "a git-annex pointer, not the file itself. Run `git annex get` in its repository",
    "<!doctype html": _WEB_PAGE,
    "<html": _WEB_PAGE,
}


def decode_text(data: bytes, origin: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and make every line end `\\n`."""
    binary = f"{origin} is binary. Only text can be read."
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if b"\0" in data:
            raise ChatuiError(binary) from error
        raise ChatuiError(f"{origin} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise ChatuiError(binary)
    if "\r" not in text:  # Much quicker than a replace that finds nothing, and a tokenizer.json has megabytes.
        return text
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit_bytes: int = MAX_TEXT_BYTES) -> str:
    return decode_text(read_bytes(path, limit_bytes), str(path))


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    with opened_within(path, limit_bytes) as file:
        is_sized = os.fstat(file.fileno()).st_size > 0  # Files under /proc claim to be empty.
        return file.read(-1 if is_sized else limit_bytes)


@contextmanager
def opened_within(path: Path, limit_bytes: int) -> Iterator[BinaryIO]:
    """Raises `ChatuiError` for all but an ordinary, readable file of up to that size."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # A pipe or a device may never end.
            raise ChatuiError(f"{path} is not an ordinary file. Name a text file.")
        if status.st_size > limit_bytes:
            actual, limit = sizes_apart(status.st_size, limit_bytes)
            raise ChatuiError(f"{path} is too large: {actual}, and the limit is {limit}. Use a part of it.")
        with path.open("rb") as file:
            yield file
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ChatuiError(f"Cannot read {path}: {cause}. Check the path and its permissions.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    """The object in one of a model's JSON files; empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise damaged(path, "it does not hold a JSON object")
    return content


def file_stamp(path: Path) -> tuple[int, int, int, int]:
    """Changes with the contents. The ctime and inode catch `cp -p` and `rsync`, which keep the size and mtime."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def damaged(path: Path, fault: str) -> ChatuiError:
    """The error for an unreadable model file. It recognises LFS pointers and error pages left by a bad download."""
    start = ""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(_SNIFFED_BYTES).decode("utf-8-sig", "replace").strip()
    for beginning, verdict in _POINTERS_AND_PAGES.items():
        if start.lower().startswith(beginning):
            return ChatuiError(f"{path} is {verdict}.")
    is_text = "".join(start.split()).isprintable() and "\ufffd" not in start[:-3]
    if start and is_text and path.suffix.lower() not in _TEXT_ENDINGS and not start.startswith(("GGUF", "PK")):
        return ChatuiError(
            f"{path} holds no weights, but text that begins “{' '.join(start.split())[:80]}”. "
            "It may be an error message that was saved in their place. Download the file again."
        )
    return ChatuiError(f"{path} is damaged ({fault}). Restore the file or download the model again.")


@contextmanager
def replacing(path: Path, mode: int = PRIVATE) -> Iterator[BinaryIO]:
    """An atomic write: the file takes the place of `path` only once it is fully written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
