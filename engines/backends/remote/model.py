"""`RemoteModel`: a model on an OpenAI-compatible server."""

import json
import random
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

from chatui.engines.backends.remote import errors, payload, probes
from chatui.engines.backends.remote.budget import ContextBudget
from chatui.engines.backends.remote.chunks import Chunk, read_chunks
from chatui.engines.backends.remote.endpoints import Endpoint
from chatui.engines.backends.remote.http import stream_request
from chatui.engines.backends.remote.model_list import ServedModel, read_opens_in_reasoning, save_opens_in_reasoning
from chatui.engines.backends.remote.negotiation import Negotiation
from chatui.engines.backends.remote.stream import ChunkStream
from chatui.engines.backends.remote.tokenizer import ServerVocabulary
from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import BrokenReply, Event, FinishReason, Started
from chatui.engines.core.messages import Control, Prompt, Request, Submission
from chatui.engines.core.model import Ability, Model
from chatui.engines.core.options import Sampling
from chatui.engines.core.progress import Notice, Progress
from chatui.engines.core.validation import expect
from chatui.engines.generation.reply_runner import IsCancelled, ReplyRunner, Take
from chatui.engines.text.earlier_reasoning import with_reasoning_inline

LATE_CHANGE = "A server takes its settings when a reply starts, so this change applies from the next reply."
NO_EARLY_ANSWER = "A server cannot be told to end its thinking. Stop the reply, switch thinking off and try again."
NO_PROBABILITIES = "This server gives no token probabilities."


class RemoteModel(Model):
    def __init__(self, endpoint: Endpoint, served: ServedModel, context: int, cache_dir: str | None = None) -> None:
        """`context` is 0 if it is unknown."""
        self.name = f"{endpoint.url}#{served.id}"
        self.defaults = Sampling()
        self.engine_reason = f"The model runs on {endpoint.host}, which decides how."
        self._endpoint, self._served, self._cache_dir = endpoint, served, cache_dir
        self._vocabulary = ServerVocabulary()
        self._budget = ContextBudget(context)
        self._replies = ReplyRunner(self.name)
        self._has_probed = False
        self._inline_tag: str | None = None
        self._refused_fields: set[str] = set()

    @property
    def info(self) -> EngineInfo:
        return EngineInfo(
            engine="remote",
            device=self._endpoint.host,
            kernels="server",
            quant="unknown",
            bf16=False,
            weight_bytes=0,
            context=self._budget.context,
            vocab_size=0,
            threads=0,
        )

    @property
    def abilities(self) -> Ability:
        return Ability.THINKING_SWITCH | Ability.REASONING_EFFORT | Ability.PICTURES

    @property
    def tokenizer(self) -> ServerVocabulary:
        return self._vocabulary

    def may_reclassify(self, request: Request) -> bool:
        parses_reasoning = self._served.server in ("llamacpp", "ollama", "openai", "system")
        return not parses_reasoning and read_opens_in_reasoning(self._reasoning_key(request), self._cache_dir) is None

    def prompt(self, request: Request) -> Prompt:
        """The messages as the server gets them. Only it can tokenize them, so the ids are placeholders."""
        expect("request", request, Request, "a Request")
        messages, left_out = self._budget.truncate(self._as_sent(request).messages)
        text = json.dumps(payload.wire_messages(messages, self._served.server), indent=2, ensure_ascii=False)
        text = re.sub(r'(?<="url": "data:image/)(\w+;base64,)[^"]*', r"\1…", text)
        return Prompt(text, (0,) * self._budget.tokens(messages), left_out)  # Programs read `len(ids)` as the size.

    def generate(self, request: Request, control: Control | None = None) -> Iterator[Event]:
        return self._replies.start(self._events, Submission(request, control or Control(self.defaults)))

    def generate_from(self, take: Take) -> Iterator[tuple[Submission, Event | Exception]]:
        return self._replies.start_many(self._events, take, parallel=1)

    def save_state(self, owner: str = "") -> None:
        """The KV cache is the server's."""

    def recall_state(self, request: Request) -> None:
        """The KV cache is the server's."""

    def close(self) -> None:
        with self._replies.idle():  # No connection outlives its reply.
            self._replies.is_closed = True

    def _events(self, submission: Submission, is_cancelled: IsCancelled) -> Generator[Event]:
        request, control = submission.request, submission.control
        request.require_messages()
        if request.resume_ids:
            raise ChatuiError("A server cannot go on from the middle of a reply. Retry it, or ask the model to go on.")
        sampling = control.sampling
        seed = random.SystemRandom().getrandbits(31) if sampling.seed is None else sampling.seed
        for text in payload.unsupported_notices(self._served.server, request, sampling):
            yield from self._replies.notice_once(text)
        yield Progress(f"Waiting for {self._endpoint.host}")
        self._probe_server(request, is_cancelled)
        negotiation = Negotiation(
            self._served, self._budget, self._refused_fields, self._as_sent(request), sampling, seed
        )
        expected = read_opens_in_reasoning(self._reasoning_key(request), self._cache_dir)
        stream, started = ChunkStream(request, self._vocabulary, sampling.max_tokens, expected), False
        try:
            for event in self._stream_events(negotiation, stream, control, is_cancelled):
                if not (started or isinstance(event, Notice | Progress)):  # Until now, the server could refuse.
                    started = True
                    yield Started((), 0, negotiation.left_out, seed)
                yield event
        except ChatuiError as error:
            if not started:
                raise
            yield from stream.finish()
            reply = stream.reply("cancelled", seed, self._budget.tokens(negotiation.messages))
            raise BrokenReply(f"{error} The text so far is kept.", reply) from None
        if not started:
            yield Started((), 0, negotiation.left_out, seed)
        yield from stream.finish()
        self._probe_server(request, is_cancelled)  # The model is loaded now, if it was not before.
        overflows = self._budget.context and self._budget.tokens(negotiation.messages) > self._budget.context
        if self._served.server == "ollama" and overflows:
            yield Notice(
                f"Ollama holds {self._budget.context:,} tokens, and has cut this prompt to fit. "
                "Raise OLLAMA_CONTEXT_LENGTH where it runs."
            )
        else:
            self._budget.calibrate(negotiation.messages, stream.prompt_tokens)
        if stream.opens_in_reasoning not in (None, expected):
            save_opens_in_reasoning(self._reasoning_key(request), bool(stream.opens_in_reasoning), self._cache_dir)
        reason = _finish_reason(stream, is_cancelled())
        yield from self._final_notices(request, stream, reason)
        yield stream.reply(reason, seed, self._budget.tokens(negotiation.messages))

    def _probe_server(self, request: Request, is_cancelled: IsCancelled) -> None:
        endpoint, served = self._endpoint, self._served
        if served.server == "ollama" and not self._has_probed:
            if context := probes.ollama_context(endpoint, served.id, is_cancelled):
                self._budget.limit_to(context)
                self._has_probed = True
        elif served.server == "llamacpp" and not self._has_probed and any(one.reasoning for one in request.messages):
            self._inline_tag = probes.llama_server_inline_tag(endpoint, served.id, is_cancelled)
            self._has_probed = not is_cancelled()

    def _as_sent(self, request: Request) -> Request:
        """Reasoning goes inside the reply where the template looks for it there, or where the server sent it so."""
        tag = self._inline_tag
        if request.thinking is False or not (tag or self._served.server in ("vllm", "sglang")):
            return request
        return replace(request, messages=tuple(with_reasoning_inline(message, tag) for message in request.messages))

    def _stream_events(
        self, negotiation: Negotiation, stream: ChunkStream, control: Control, is_cancelled: IsCancelled
    ) -> Iterator[Event]:
        if is_cancelled():
            return
        sampling, sent = control.sampling, set()
        with closing(self._chunks(negotiation)) as chunks:
            for chunk in chunks:
                if is_cancelled():
                    return
                for text in _steering_notices(control, sampling):
                    if text not in sent:
                        sent.add(text)
                        yield Notice(text)
                if isinstance(chunk, Notice):
                    yield chunk
                elif chunk:
                    if chunk.progress:
                        yield chunk.progress
                    yield from stream.push(chunk)
                if stream.stopped:
                    return

    def _chunks(self, negotiation: Negotiation) -> Generator[Chunk | Notice | None]:
        endpoint, is_accepted = self._endpoint, False
        read = partial(read_chunks, endpoint=endpoint)
        while True:
            try:
                body = negotiation.body()
                with closing(stream_request(endpoint, "/chat/completions", body, read, endpoint.timeout)) as chunks:
                    for chunk in chunks:
                        if chunk and not chunk.progress and not is_accepted:
                            is_accepted = True
                            yield from map(Notice, negotiation.accepted())
                        yield chunk
                return
            except errors.Refused as refusal:
                if is_accepted or not negotiation.adapt_to(refusal):
                    raise

    def _final_notices(self, request: Request, stream: ChunkStream, reason: FinishReason) -> Iterator[Notice]:
        if request.top_logprobs and stream.ids and not stream.has_logprobs:
            yield from self._replies.notice_once(NO_PROBABILITIES)
        if stream.passed_limit:
            yield from self._replies.notice_once(
                "This server goes past the token limit, so chatui ends its replies there."
            )
        if stream.finish_reason == "content_filter":
            yield Notice("The server's content filter ended this reply.")
        elif stream.calls_a_tool and not request.tools:
            yield Notice("The model called a tool, and none was offered. Ask it to answer without.")
        elif stream.is_empty and reason != "cancelled" and not stream.stopped:
            yield Notice(f"{self._endpoint.host} sent an empty reply. Try again, or look at the server's log.")

    def _reasoning_key(self, request: Request) -> str:
        return f"{self.name} opens in reasoning with thinking {request.thinking}"


def _steering_notices(control: Control, sent: Sampling) -> Iterator[str]:
    if control.sampling != sent:
        yield LATE_CHANGE
    if control.end_thinking:
        yield NO_EARLY_ANSWER


def _finish_reason(stream: ChunkStream, is_cancelled: bool) -> FinishReason:
    if is_cancelled and not (stream.stopped or stream.finish_reason):
        return "cancelled"
    if stream.passed_limit:
        return "length"
    return "length" if stream.finish_reason == "length" and not stream.stopped else "stop"
