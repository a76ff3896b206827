"""Reading the terminal so that no byte ends the app, and a paste arrives as it was sent.

Textual's own reader dies on a byte that is not UTF-8 and on some escape sequences, and inside a paste it drops escape
sequences or types them as keys. It has no public hook for that, so this replaces the input thread of its driver and
uses its private parser. tests/app/test_textual_internals.py fails if Textual changes either.
"""

import codecs
import os
import re
import select
from collections.abc import Iterator
from dataclasses import dataclass

from textual import events
from textual._xterm_parser import XTermParser
from textual.drivers.linux_driver import LinuxDriver
from textual.message import Message

from chatui.app.logs import log_exception

_PASTE_START, _PASTE_END = "\x1b[200~", "\x1b[201~"
_UNDECODED = re.compile("[\udc80-\udcff]")
_POLL_S = 0.1


class NotUtf8(Message):
    """The terminal sent bytes of another encoding. They arrive as replacement characters."""


@dataclass
class InputFailed(Message):
    error: Exception


class InputReader:
    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode
        self._parser = XTermParser()
        self._pasted: str | None = None

    def feed(self, data: bytes) -> Iterator[Message]:
        text, undecoded = _UNDECODED.subn("\ufffd", self._decode(data))
        while text:
            if self._pasted is None:
                keys, start, text = text.partition(_PASTE_START)
                yield from self._keys(keys)
                self._pasted = "" if start else None
            else:
                searched = max(len(self._pasted) - len(_PASTE_END), 0)
                pasted = self._pasted + text
                if (end := pasted.find(_PASTE_END, searched)) >= 0:
                    yield events.Paste(pasted[:end])
                    self._pasted, text = None, pasted[end + len(_PASTE_END) :]
                else:
                    self._pasted, text = pasted, ""
        if undecoded:
            yield NotUtf8()

    def tick(self) -> Iterator[Message]:
        """An Esc with nothing after it becomes a key once some time has passed."""
        yield from self._parser.tick()

    def _keys(self, text: str) -> Iterator[Message]:
        for character in text:
            try:
                yield from self._parser.feed(character)
            except Exception as error:
                log_exception(error)
                self._parser = XTermParser()


class TerminalDriver(LinuxDriver):
    def run_input_thread(self) -> None:
        try:
            self._read_input()
        except Exception as error:  # Textual would end the app with status 0 and no message.
            log_exception(error)
            self.send_message(InputFailed(error))

    def _read_input(self) -> None:
        reader = InputReader()
        while not self.exit_event.is_set():
            if select.select([self.fileno], [], [], _POLL_S)[0]:
                for message in reader.feed(os.read(self.fileno, 65536)):
                    self.process_message(message)
            for message in reader.tick():
                self.process_message(message)
