"""One request and its replies, from their submission to their end."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from chatui.app import formatting
from chatui.app.server import limits
from chatui.app.server.api_request import ApiRequest
from chatui.app.server.errors import ApiError, as_api_error
from chatui.engines.core.errors import Cancelled
from chatui.engines.core.events import PromptLogprobs, Reply, Started, Text, Token
from chatui.engines.core.messages import Control, Request
from chatui.engines.core.model import Model
from chatui.engines.core.options import Sampling
from chatui.engines.core.progress import Notice
from chatui.engines.core.tools import ToolCall
from chatui.engines.worker import Failed, Job, Worker

Piece = Started | PromptLogprobs | Token | Text | ToolCall | Reply
Ending = Literal["stop", "tool_calls", "length", "context"]
_SEEDS = 2**63


@dataclass(eq=False)
class Choice:
    """One reply. Its fields hold what has been drained."""

    index: int
    request: Request
    control: Control
    job: Job = field(init=False)
    started: Started | None = None
    prompt_logprobs: tuple[Token, ...] = ()
    tokens: list[Token] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    reasoning_tokens: int = 0
    calls: list[ToolCall] = field(default_factory=list)
    reply: Reply | None = None
    has_enough: bool = False
    """The server itself ended it, after the one call that the client allows."""

    @property
    def ending(self) -> Ending:
        assert self.reply
        if self.reply.finish_reason == "length" and not self.has_enough:
            return "context" if self.reply.context_full else "length"
        return "tool_calls" if self.calls else "stop"

    @property
    def tokens_per_s(self) -> float:
        elapsed = self.job.last_token_at - self.job.first_token_at
        return max(len(self.tokens) - 1, 0) / elapsed if elapsed > 0 else 0.0


class Exchange:
    """It lives on the server's thread. The app's thread only reads it."""

    def __init__(self, route: str, client: str, body: bytes) -> None:
        self.id, self.created = secrets.token_hex(12), time.time()
        self.route, self.client, self.body = route, client, body
        self.model_name = ""
        self.choices: list[Choice] = []
        self.notices: list[str] = []
        self.error: ApiError | None = None
        self.is_over = False
        self._n = 1
        self._arrived: deque[tuple[Choice, object]] = deque()
        self._news = asyncio.Event()

    def submit(self, asked: ApiRequest, model: Model, worker: Worker, defaults: Sampling, top_logprobs: int) -> None:
        """`top_logprobs` is the least to record."""
        self._asked, self._n, self._loop = asked, asked.n, asyncio.get_running_loop()
        sampling = replace(defaults, **asked.sampling)
        start = tuple(model.tokenizer.encode(asked.prefill)) if asked.prefill else ()
        for prompt in asked.prompts:
            request = replace(prompt, resume_ids=start, top_logprobs=max(prompt.top_logprobs, top_logprobs))
            for number in range(asked.n):
                seed = None if sampling.seed is None else (sampling.seed + number) % _SEEDS
                choice = Choice(len(self.choices), request, Control(replace(sampling, seed=seed)))
                choice.job = worker.serve(model, request, choice.control, partial(self._receive, choice, _Counts()))
                self.choices.append(choice)

    def cancel(self) -> None:
        for choice in self.choices:
            choice.control.cancelled = True

    @property
    def is_complete(self) -> bool:
        return bool(self.choices) and all(choice.reply for choice in self.choices)

    @property
    def has_started(self) -> bool:
        return any(choice.started for choice in self.choices)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(started.prompt_token_ids) for started in self._prompts)

    @property
    def cached_tokens(self) -> int:
        return sum(min(started.reused_tokens, len(started.prompt_token_ids)) for started in self._prompts)

    @property
    def output_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    @property
    def figures(self) -> list[str]:
        """How it stands, in words that hold nothing of the prompt."""
        figures = []
        if self.has_started:
            cached = f" ({self.cached_tokens:,} cached)" if self.cached_tokens else ""
            figures += [f"{self.prompt_tokens:,} in{cached}", f"{self.output_tokens:,} out"]
        if speed := sum(choice.tokens_per_s for choice in self.choices):
            figures.append(formatting.speed(speed))
        if self.error:
            figures.append(f"{self.error.status} {self.error.code}")
        elif not self.is_complete:
            figures.append("client left" if self.is_over else "running" if self.has_started else "waiting")
        return figures

    async def wait(self, timeout_s: float) -> None:
        """Until a reply starts, gives its first text or ends. Other tokens wake no one: that would slow decoding."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._news.wait()
        self._news.clear()

    def drain(self) -> Iterator[tuple[Choice, Piece]]:
        """Raises the error of a reply that has failed."""
        for _ in range(len(self._arrived)):
            choice, event = self._arrived.popleft()
            if piece := self._absorb(choice, event):
                yield choice, piece

    @property
    def _prompts(self) -> list[Started]:
        return [choice.started for choice in self.choices[:: self._n] if choice.started]

    def _receive(self, choice: Choice, counts: "_Counts", event: object) -> None:
        """On the worker's thread, so that a limit acts at the very next token."""
        if isinstance(event, Text | ToolCall) and choice.has_enough:
            return
        self._arrived.append((choice, event))
        if isinstance(event, Token):
            counts.tokens += 1
            if (budget := self._asked.thinking_budget) is not None and counts.tokens >= budget:
                choice.control.end_thinking = True
        elif isinstance(event, ToolCall) and self._asked.single_call:
            choice.has_enough = choice.control.cancelled = True
        elif isinstance(event, Text):
            counts.texts += 1
        if isinstance(event, Started | Reply | Failed) or (isinstance(event, Text) and counts.texts == 1):
            with suppress(RuntimeError):  # The server has stopped.
                self._loop.call_soon_threadsafe(self._news.set)

    def _absorb(self, choice: Choice, event: object) -> Piece | None:
        match event:
            case Token():
                choice.tokens.append(event)
            case Text() if not choice.tokens:  # The client's own start of the answer.
                return None
            case Text(text, is_reasoning=True):
                choice.reasoning += text
                choice.reasoning_tokens = len(choice.tokens)
            case Text(text):
                choice.text += text
            case ToolCall():
                choice.calls.append(event)
            case Started():
                choice.started = event
            case PromptLogprobs(tokens):
                choice.prompt_logprobs = tokens
            case Reply(finish_reason="cancelled") | Failed(Cancelled()) if not choice.has_enough:
                message = "The model was unloaded or changed during the request. Send it again."
                raise ApiError(503, "model_unloaded", message, limits.RETRY_AFTER_S)
            case Reply():
                choice.reply = event
            case Failed(error):
                raise as_api_error(error, is_ours=choice.started is not None)
            case Notice(text):
                self.notices.append(text)
                return None
            case _:
                return None
        return event


@dataclass
class _Counts:
    tokens: int = 0
    texts: int = 0
