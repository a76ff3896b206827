"""Reading the small text files that people and models supply, and writing files whole or not at all."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from chatui.engines.errors import ChatuiError


def decode_text(data: bytes, origin: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and make every line end `\\n`."""
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise ChatuiError(f"{origin} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from error


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise ChatuiError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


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


def damaged(path: Path, fault: str) -> ChatuiError:
    return ChatuiError(f"{path} is damaged ({fault}). Restore the file or download the model again.")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file, readable by its owner alone, that takes the place of `path` only once it is fully written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
