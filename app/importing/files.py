"""The JSON files in a file, a folder or a zip."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import decode_text, read_text

LIMIT_BYTES = 1_000_000_000
_SUFFIXES = (".json", ".jsonl", ".ndjson")
File = tuple[str, Callable[[], str]]
"""Its name, and what reads it."""


def holds_files(path: Path) -> bool:
    return os.path.isdir(path) or path.suffix.lower() == ".zip" or (os.path.isfile(path) and zipfile.is_zipfile(path))  # noqa: PTH112, PTH113


def files_in(path: Path) -> Iterator[File]:
    """Each must be read before the next is taken."""
    if not holds_files(path):
        yield str(path), partial(read_text, path, LIMIT_BYTES)
    elif path.is_dir():
        for file in sorted(path.rglob("*")):
            if _is_json(file.name) and file.is_file():
                yield str(file), partial(read_text, file, LIMIT_BYTES)
    else:
        try:
            archive = zipfile.ZipFile(path)
        except (OSError, zipfile.BadZipFile) as error:
            cause = getattr(error, "strerror", None) or "it is cut short, or is no zip file"
            raise ChatuiError(f"Cannot import {path}: {cause}. Check the path, or download it again.") from error
        with archive:
            for member in archive.infolist():
                if _is_json(member.filename.rpartition("/")[2]):
                    yield f"{path}/{member.filename}", partial(_read_member, archive, member)


def _is_json(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not name.startswith(".")


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> str:
    if member.file_size > LIMIT_BYTES:
        raise ChatuiError(f"{member.filename} is too large: the limit is {LIMIT_BYTES // 10**6:,} MB.")
    try:
        with archive.open(member) as file:
            return decode_text(file.read(member.file_size), member.filename)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ChatuiError(f"{member.filename} cannot be unpacked ({error}).") from error
