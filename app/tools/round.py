"""Running the calls of one reply in turn, each once the user has agreed."""

from collections.abc import Sequence
from concurrent.futures import Future
from itertools import takewhile
from typing import Literal

from chatui.app.store.records import Call, ChatMessage
from chatui.app.tools.toolbox import Result, Toolbox

MAX_ROUNDS = 16
MAX_RESULT_CHARACTERS = 32_000
TOO_MANY_ROUNDS = f"The model has called tools {MAX_ROUNDS} times in a row, so it is stopped. Ask for less at once."
Answer = Literal["yes", "no", "always"]


def is_past_the_limit(branch: Sequence[ChatMessage]) -> bool:
    return len(list(takewhile(lambda message: message.calls, reversed(branch)))) > MAX_ROUNDS


class ToolRound:
    """Its owner calls `tick` until it `is_done`."""

    def __init__(self, toolbox: Toolbox, message: ChatMessage, context: int) -> None:
        self.message, self._toolbox = message, toolbox
        self._waiting = list(message.calls)
        self._future: Future[Result] | None = None
        # A token has about four characters, so a result takes at most about a quarter of the context.
        self._limit = min(MAX_RESULT_CHARACTERS, context or MAX_RESULT_CHARACTERS)

    @property
    def is_done(self) -> bool:
        return not self._waiting

    @property
    def running(self) -> Call | None:
        return self._waiting[0] if self._future else None

    @property
    def asking(self) -> Call | None:
        """The call that waits for an answer."""
        call = self._waiting[0] if self._waiting and not self._future else None
        return call if call and self._toolbox.server_of(call.name) and call.name not in self._toolbox.allowed else None

    def tick(self) -> bool:
        """Returns whether the message changed."""
        if self.is_done or self.asking or (self._future and not self._future.done()):
            return False
        call = self._waiting[0]
        if self._future:
            text, is_error = self._future.result()
            self._finish("failed" if is_error else "done", text)
        elif self._toolbox.server_of(call.name):
            self._start()
        else:
            self._finish("failed", f"there is no tool named {call.name}.")
        return True

    def answer(self, answer: Answer) -> None:
        if call := self.asking:
            if answer == "always":
                self._toolbox.allowed.add(call.name)
            if answer == "no":
                self._finish("refused", "the user did not allow this call.")
            else:
                self._start()

    def stop(self) -> None:
        if self._future and self._future.done():
            self.tick()
        elif self._future:
            self._future.cancel()
        self._waiting, self._future = [], None

    def _start(self) -> None:
        call = self._waiting[0]
        call.outcome = "stopped"  # That is what a kill leaves in the store.
        self._future = self._toolbox.call(call.name, call.arguments)

    def _finish(self, outcome: Literal["done", "failed", "refused"], text: str) -> None:
        if len(text) > self._limit:
            text = f"{text[: self._limit]}\n[Cut here: the result has {len(text):,} characters.]"
        call, self._future = self._waiting.pop(0), None
        call.outcome, call.result = outcome, text.encode(errors="replace").decode()
