"""The lines of a batch, read a block at a time from a file or a pipe."""

import codecs
import io
import json
import os
import select
import stat
import sys
from collections.abc import Iterator
from typing import NamedTuple

from chatui.engines.core.errors import ChatuiError

MAX_LINE_CHARACTERS = 16_000_000
_BLOCK_BYTES = 1 << 16


class Line(NamedTuple):
    number: int
    text: str
    """Cut a little after `MAX_LINE_CHARACTERS`. Bytes that are not UTF-8 stand as lone surrogates."""


class BatchFile:
    """Opening it raises `ChatuiError` for all that is wrong with the file as a whole. `-` is standard input."""

    def __init__(self, path: str) -> None:
        self._name = "Standard input" if path == "-" else path
        if path == "-" and sys.stdin is None:
            raise ChatuiError("Standard input is closed. Pipe the batch in, or name a file.")
        try:
            self._file = io.FileIO(sys.stdin.fileno() if path == "-" else path, closefd=path != "-")
        except OSError as error:
            raise self._unreadable(error) from error
        try:
            self._start = self._read_start()
            self._encoding = json.detect_encoding(self._start)
            self._check_start()
            self.count = self._count()
            """Of the lines that are not blank. None for a pipe."""
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def lines(self) -> Iterator[Line | None]:
        """Those that are not blank, and None whenever a pipe has nothing more yet: running replies must not wait."""
        number, unfinished = 0, ""
        for text in self._texts():
            if text is None:
                yield None
                continue
            *ends, rest = text.split("\n")
            for end in ends:
                number += 1
                line, unfinished = (unfinished + end).removeprefix("\ufeff"), ""  # `cat` keeps each file's BOM.
                if line.strip():
                    yield Line(number, line)
            if len(unfinished) <= MAX_LINE_CHARACTERS:
                unfinished += rest

    def wait(self, seconds: float) -> bool:
        """Whether there is more to read, or the end has come, within this time."""
        return bool(select.select([self._file], [], [], seconds)[0])

    def _texts(self) -> Iterator[str | None]:
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self._encoding)("surrogateescape"), True)
        block = self._start
        try:
            while block:
                yield decoder.decode(block)
                while not self.wait(0):
                    yield None
                block = self._read()
            yield decoder.decode(b"", final=True) + "\n"
        except UnicodeDecodeError as error:
            raise ChatuiError(f"{self._name} is not valid {error.encoding} text. Save it as UTF-8.") from error

    def _read(self) -> bytes:
        try:
            return os.read(self._file.fileno(), _BLOCK_BYTES)
        except OSError as error:
            raise self._unreadable(error) from error

    def _read_start(self) -> bytes:
        """Enough to tell the encoding."""
        start = b""
        while len(start) < 4 and b"\n" not in start and (block := self._read()):
            start += block
        return start

    def _check_start(self) -> None:
        text = self._start.decode(self._encoding, "replace")
        if not text:
            raise ChatuiError(f"{self._name} is empty. A batch has a prompt or a JSON object on each line.")
        if "\0" in text:
            raise ChatuiError(f"{self._name} is binary. A batch has a prompt or a JSON object on each line.")
        first = "".join(text.lstrip().splitlines()[:1]).strip()
        if first in ("[", "{") or first.startswith(("[{", "[ {")):
            raise ChatuiError(f"{self._name} is one JSON document. Put one object on each line, as jq -c does.")

    def _count(self) -> int | None:
        if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            return None
        position = self._file.tell()
        count = sum(1 for _ in self.lines())
        self._file.seek(position)
        return count

    def _unreadable(self, error: OSError) -> ChatuiError:
        return ChatuiError(f"Cannot read {self._name}: {error.strerror}. Check the path and its permissions.")
