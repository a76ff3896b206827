"""Printing a reply, as it streams or as JSON."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from chatui.app.cli.reporter import Reporter, silence
from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import BrokenReply, Event, Reclassified, Reply, Text, Token
from chatui.engines.core.messages import Control, Request
from chatui.engines.core.model import Model
from chatui.engines.core.progress import Notice, Progress

if TYPE_CHECKING:
    from chatui.app.store.records import Ending


class ReplyOutput:
    """The answer goes to stdout, and the rest to stderr. If a write to stdout fails, `on_failure` is called."""

    def __init__(self, reporter: Reporter, on_failure: Callable[[], None], *, may_reclassify: bool) -> None:
        """If the model `may_reclassify` its answer as reasoning, a file or a pipe gets none until that is known."""
        self._held: list[Text] | None = [] if may_reclassify and not sys.stdout.isatty() else None
        self._reporter = reporter
        self._on_failure = on_failure
        self._last: Text | None = None
        self._failure: OSError | None = None

    def show(self, event: Event) -> None:
        if isinstance(event, Progress | Notice):
            self._reporter(event)
        elif isinstance(event, Reclassified):
            self._reclassify(event)
        elif isinstance(event, Text) and self._held is not None and not event.is_reasoning:
            self._held.append(event)
        elif isinstance(event, Text):
            self._release()
            if self._last and self._last.is_reasoning and not event.is_reasoning:
                self._reporter.write("\n\n")
            self._last = event
            if event.is_reasoning:
                self._reporter.write(event.text)
            else:
                self.print(event.text)

    def _reclassify(self, event: Reclassified) -> None:
        if self._held is not None:
            self._held = None
            self.show(Text(event.reasoning, is_reasoning=True))
        elif self._last:
            self.end_line()
            self._reporter.notice(f"The text above was the model's {'reasoning' if event.reasoning else 'answer'}.")
        self.show(Text(event.text))

    def _release(self) -> None:
        held, self._held = self._held or [], None
        for piece in held:
            self.show(piece)

    def end_line(self) -> None:
        self._release()
        if self._last and not self._last.text.endswith("\n"):
            self.show(Text("\n", self._last.is_reasoning))

    def print(self, text: str) -> None:
        self._reporter.wipe()
        try:
            sys.stdout.write(text)
            sys.stdout.flush()
        except OSError as error:
            self._failure = error
            silence(sys.stdout)
            self._on_failure()

    def raise_failure(self) -> None:
        if isinstance(self._failure, BrokenPipeError):  # The reader closed the pipe, as `head` does.
            raise click.exceptions.Exit(1)
        if self._failure:
            raise ChatuiError(f"Cannot write the reply: {self._failure.strerror}. Send it to another place.")


class Turn:
    """Shows a reply as it comes, and keeps it with the error that cut it short, if any."""

    reply: Reply

    def __init__(self, model: Model, control: Control, output: ReplyOutput, *, with_text: bool) -> None:
        self.model, self.control, self._output, self._with_text = model, control, output, with_text
        self.tokens: list[Token] = []
        self.error: ChatuiError | None = None

    @property
    def ending(self) -> "Ending":
        if self.error:
            return "error"
        return "context" if self.reply.context_full else self.reply.finish_reason

    def run(self, request: Request) -> None:
        self.tokens = []
        try:
            for event in self.model.generate(request, self.control):
                if isinstance(event, Token):
                    self.tokens.append(event)
                elif isinstance(event, Reply):
                    self.reply = event
                elif self._with_text or not isinstance(event, Text | Reclassified):
                    self._output.show(event)
        except BrokenReply as error:
            self.reply, self.error = error.reply, error
        finally:
            self._output.end_line()


def reply_as_json(reply: Reply, tokens: list[Token], info: EngineInfo, load_s: float) -> dict[str, object]:
    return {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tool_calls": [],
        "finish_reason": reply.finish_reason,
        "seed": reply.seed,
        "prompt_token_ids": reply.prompt_token_ids,
        "token_ids": reply.token_ids,
        "cached_tokens": reply.cached_tokens,
        "top_logprobs": [token.top_logprobs for token in tokens],
        "engine": info.engine,
        "device": info.device,
        "kernels": info.kernels,
        "quant": info.quant,
        "weight_bytes": info.weight_bytes,
        "timings": {"load_s": load_s, "prefill_s": reply.prefill_s, "decode_s": reply.decode_s},
    }
