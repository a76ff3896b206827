"""`chatui run --batch`: a reply to each line of a file, several at once, written in the file's order."""

import json
import time
from collections import deque
from dataclasses import dataclass, field

from chatui.app import formatting
from chatui.app.cli.batch_file import BatchFile, Line
from chatui.app.cli.batch_line import as_submission, read_fields
from chatui.app.cli.reply_output import ReplyOutput, reply_as_json
from chatui.app.cli.reporter import Reporter
from chatui.app.config import LayeredSettings
from chatui.app.logs import explain
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import BrokenReply, Event, Reply, Token
from chatui.engines.core.messages import Submission
from chatui.engines.core.model import Ability, Model
from chatui.engines.core.progress import Notice

MAX_UNWRITTEN = 1024
"""Results wait in memory for the lines before them, so reading pauses this far ahead of the output."""
_INPUT_POLL_S = 0.1


@dataclass
class _Entry:
    """A line that has been read, and whose result is not written yet."""

    line: int
    id: str | int | None = None
    token_count: int = 0
    keeps_tokens: bool = False
    tokens: list[Token] = field(default_factory=list)
    result: str | None = None


class Batch:
    def __init__(
        self, file: BatchFile, model: Model, settings: LayeredSettings, reporter: Reporter, load_s: float
    ) -> None:
        self._file, self._model, self._settings, self._reporter, self._load_s = file, model, settings, reporter, load_s
        self._lines = file.lines()
        self._unwritten: deque[_Entry] = deque()
        self._running: dict[Submission, _Entry] = {}
        self._takes_more = True
        self._done = self._cancelled = self._tokens = 0
        self._began = time.perf_counter()
        self.failed = 0
        self.read_error: ChatuiError | None = None
        self.output = ReplyOutput(reporter, self.cancel, may_reclassify=False)

    def run(self) -> None:
        try:
            while self._takes_more:
                for submission, event in self._model.generate_from(self._take):
                    self._accept(submission, event)
                if self._takes_more:  # All that a pipe has sent so far is answered.
                    self._file.wait(_INPUT_POLL_S)
        finally:  # Whatever has ended the batch, the results that were waiting for an earlier line are kept.
            for entry in self._unwritten:
                if entry.result:
                    self.output.print(f"{entry.result}\n")

    def cancel(self) -> None:
        """Reads no further. The replies that have begun end at once, and are written as far as they came."""
        self._takes_more = False
        for submission in self._running:
            submission.control.cancelled = True

    def figures(self) -> str:
        total = "" if self._file.count is None else f" of {self._file.count:,}"
        parts = [f"{self._done:,}{total} done"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self._cancelled:
            parts.append(f"{self._cancelled:,} cancelled")
        seconds = time.perf_counter() - self._began
        tokens = self._tokens + sum(entry.token_count for entry in self._running.values())
        return f"{', '.join(parts)}; {formatting.count(tokens, 'token')} at {formatting.speed(tokens / seconds)}"

    def _take(self) -> Submission | None:
        """The next good line. None while a pipe has nothing more, or the output has to catch up."""
        while self._takes_more and len(self._unwritten) < MAX_UNWRITTEN:
            try:
                line = next(self._lines)
            except StopIteration:
                self._takes_more = False
            except ChatuiError as error:  # The replies that have begun may still end.
                self._takes_more, self.read_error = False, error
            else:
                if line is None:
                    return None
                if submission := self._admit(line):
                    return submission
        return None

    def _admit(self, line: Line) -> Submission | None:
        entry = _Entry(line.number)
        self._unwritten.append(entry)
        try:
            fields = read_fields(line.text)
            entry.id = fields.get("id")
            submission = as_submission(fields, self._settings, self._model.defaults)
        except ChatuiError as error:
            self._finish(entry, error)
            return None
        entry.keeps_tokens = bool(submission.request.top_logprobs)
        self._running[submission] = entry
        if not self._takes_more:  # A signal came meanwhile.
            self.cancel()
        return submission

    def _accept(self, submission: Submission, event: Event | Exception) -> None:
        entry = self._running[submission]
        if isinstance(event, Token):
            entry.token_count += 1
            if entry.keeps_tokens:
                entry.tokens.append(event)
        elif isinstance(event, Notice):
            self._reporter.notice(f"line {entry.line}: {event.text}")
        elif isinstance(event, Reply | ChatuiError):
            self._finish(self._running.pop(submission), event)
        elif isinstance(event, Exception):
            raise event
        self._reporter.status(self.figures)

    def _finish(self, entry: _Entry, outcome: Reply | ChatuiError) -> None:
        result: dict[str, object] = {"line": entry.line}
        if entry.id is not None:
            result["id"] = entry.id
        if isinstance(outcome, ChatuiError):
            self.failed += 1
            result["error"] = explain(outcome)
            self._reporter.notice(f"line {entry.line}: {result['error']}")
        elif outcome.finish_reason == "cancelled":
            self._cancelled += 1
        else:
            self._done += 1
        reply = outcome.reply if isinstance(outcome, BrokenReply) else outcome
        if isinstance(reply, Reply):
            self._tokens += reply.counts.tokens
            result |= reply_as_json(reply, entry.tokens, self._model.info, self._load_s)
            if reply.context_full and Ability.LOCAL in self._model.abilities:
                self._reporter.notice(f"line {entry.line}: The reply filled the context. Raise it with --context.")
        entry.result, entry.tokens = json.dumps(result), []
        while self._unwritten and (written := self._unwritten[0].result):
            self._unwritten.popleft()
            self.output.print(f"{written}\n")
