"""Reading the small text files that people and models supply, and writing files whole or not at all."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from chatui.engines.errors import ChatuiError


def decode_text(data: bytes, origin: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return data.decode(json.detect_encoding(data))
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


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
