"""A home folder of the benchmark's own, with made-up chats, and ways to start chatui in it."""

import json
import os
import random
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from itertools import accumulate
from pathlib import Path

from chatui.app.benchmark.terminal import CHATUI, Terminal
from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.app.store.records import ChatMessage
from chatui.app.store.store import FILE_NAME
from chatui.engines.core.errors import ChatuiError

LAST_WORD = "Zanzibar"
_WITH_THE_PANEL = (140, 40)


class Rig:
    def __init__(self, home: Path, model: str, flags: Sequence[str]) -> None:
        self.home = home
        self._environment = {"CHATUI_HOME": str(home)}
        self._arguments = [model, *flags, "--seed", "1", "--ignore-eos", "--no-speculate"]
        self._random = random.Random(1)
        prose = files("chatui.assets").joinpath("calibration.txt")
        self.words = list(dict.fromkeys(word for word in prose.read_text(encoding="utf-8").split() if word.isalpha()))
        self._weights = list(accumulate(1 / rank for rank in range(1, len(self.words) + 1)))

    def store(self) -> Store:
        return Store(self.home / "data" / FILE_NAME)

    def prose(self, words: int) -> str:
        """Words with the frequencies of a natural language."""
        return " ".join(self._random.choices(self.words, cum_weights=self._weights, k=words))

    def save(self, texts: Sequence[str]) -> None:
        chat = Chat()
        for number, text in enumerate(texts):
            chat.add(ChatMessage(parent=chat.current, role="assistant" if number % 2 else "user", content=text))
        with self.store() as store:
            store.save(chat)

    def save_long_chat(self) -> None:
        replies = [f"{self.prose(30)}\n\n```python\n{code(12)}```\n\n- {self.prose(8)}" for _ in range(500)]
        replies[-1] += f" {LAST_WORD}"
        self.save([text for reply in replies for text in (self.prose(12), reply)])

    def last_reply(self) -> ChatMessage:
        with self.store() as store:
            return store.load(store.chats()[0].id).branch()[-1]

    def start(self, *flags: str) -> Terminal:
        return Terminal([*CHATUI, *self._arguments, *flags], self._environment, _WITH_THE_PANEL)

    @contextmanager
    def app(self, *flags: str, open_until: str = "") -> Iterator[Terminal]:
        """The app with its model ready, and with `open_until` the newest chat open up to that text."""
        with self.start(*flags) as terminal:
            terminal.expect("is ready")
            if open_until:
                terminal.send("\x0f\r")
                terminal.expect(open_until)
            terminal.wait(0.3)
            yield terminal

    def run_speed(self, depth: int, *flags: str) -> float:
        """The decode speed of `chatui run` after a prompt of about `depth` tokens."""
        command = [*CHATUI, "run", *self._arguments, *flags, "--raw", "--json", "-p", " a" * depth]
        done = subprocess.run(
            command, env=os.environ | self._environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if done.returncode:
            raise ChatuiError(done.stderr.strip().removeprefix("chatui: "))
        reply = json.loads(done.stdout)
        return float((len(reply["token_ids"]) - 1) / reply["timings"]["decode_s"])


def code(lines: int) -> str:
    return "".join(f"x = f({number % 10})\n" for number in range(lines))
