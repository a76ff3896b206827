"""A model on a server, with the face of a local one."""

import json
import random
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NoReturn

from chatui.engines.contract import EngineInfo, Wanted
from chatui.engines.conversation import BrokenReply, Control, Event, FinishReason, Prompt, Request, Started
from chatui.engines.errors import ChatuiError
from chatui.engines.model import Model
from chatui.engines.monitor import Notice, Progress
from chatui.engines.options import Sampling
from chatui.engines.remote import faults, payload
from chatui.engines.remote.answer import Answer
from chatui.engines.remote.chunks import Chunk, read_chunks
from chatui.engines.remote.endpoints import Endpoint
from chatui.engines.remote.exchange import exchange
from chatui.engines.remote.pieces import ServerPieces
from chatui.engines.remote.served import ServedModel
from chatui.engines.text.template import named_template

LATE_CHANGE = "A server takes its settings when a reply starts, so this change applies from the next reply."
NO_EARLY_ANSWER = "A server cannot be told to end its thinking. Stop the reply, switch thinking off and try again."
NO_PROBABILITIES = "This server gives no token probabilities."


@dataclass(frozen=True)
class _NoEngine:
    info: EngineInfo
    chunk_tokens: int = 1
    draft_tokens: int = 0

    def feed(self, ids: Sequence[int], wanted: Wanted) -> NoReturn:
        raise ChatuiError("A server gives text and no logits, so this works only with a local model.")

    def rewind(self, length: int) -> int:
        return 0

    def close(self) -> None:
        """No connection outlives its reply."""


class RemoteModel(Model):
    def __init__(self, endpoint: Endpoint, served: ServedModel, context: int) -> None:
        """`context` is 0 if it is unknown."""
        self._endpoint, self._served, self._pieces = endpoint, served, ServerPieces()
        self._refused_fields: set[str] = set()
        info = EngineInfo(
            engine="remote",
            device=endpoint.host,
            kernels="server",
            quant="unknown",
            bf16=False,
            weight_bytes=0,
            context=context,
            vocab_size=0,
            threads=0,
        )
        super().__init__(
            name=f"{endpoint.url}#{served.id}",
            engine=_NoEngine(info),
            engine_reason=f"The model runs on {endpoint.host}, which decides how.",
            tokenizer=self._pieces,
            template=named_template("plain"),
            end_ids=frozenset(),
            defaults=Sampling(),
        )

    @property
    def can_switch_thinking(self) -> bool:
        return True

    def prompt(self, request: Request) -> Prompt:
        """The messages as the server gets them; it applies the template. The number of ids is an estimate."""
        messages, left_out = payload.fitted(request.messages, self.info.context)
        sent = payload.build_body(self._served.id, "", messages, request, self.defaults, 0)["messages"]
        ids = (0,) * payload.estimated_prompt_tokens(messages)
        return Prompt(json.dumps(sent, indent=2, ensure_ascii=False), ids, left_out)

    def _events(self, request: Request, control: Control) -> Generator[Event]:
        if self._closed:
            raise ChatuiError(f"{self.name} is closed. Load it again.")
        if not request.messages:
            raise ChatuiError("There is no message to answer. Send one first.")
        if request.resume_ids:
            raise ChatuiError("A server cannot go on from the middle of a reply. Retry it, or ask the model to go on.")
        sampling, served = control.sampling, self._served
        seed = random.SystemRandom().getrandbits(31) if sampling.seed is None else sampling.seed
        messages, left_out = payload.fitted(request.messages, self.info.context)
        for text in payload.limits(served.server, request, sampling):
            yield from self._once(text)
        yield Progress(f"Waiting for {self._endpoint.host}")
        answer, started = Answer(request, self._pieces), False
        ending = seed, sampling.max_tokens, payload.estimated_prompt_tokens(messages)
        try:
            body = payload.build_body(served.id, served.server, messages, request, sampling, seed)
            for event in self._stream(body, answer, control):
                if not (started or isinstance(event, Notice)):  # Until now, the server could refuse the prompt.
                    started = True
                    yield Started((), 0, left_out, seed)
                yield event
        except ChatuiError as error:
            if not started:
                raise
            yield from answer.finish()
            raise BrokenReply(f"{error} The text so far is kept.", answer.reply("cancelled", *ending)) from None
        if not started:
            yield Started((), 0, left_out, seed)
        yield from answer.finish()
        if request.top_logprobs and answer.ids and not answer.has_probabilities:
            yield from self._once(NO_PROBABILITIES)
        if answer.finish_reason == "content_filter":
            yield Notice("The server's content filter ended this reply.")
        yield answer.reply(_reason(answer, control), *ending)

    def _stream(self, body: dict[str, Any], answer: Answer, control: Control) -> Iterator[Event]:
        sampling, told = control.sampling, set()
        with closing(self._chunks(body)) as chunks:
            for chunk in () if control.cancelled else chunks:
                if control.cancelled:
                    return
                for text, applies in (
                    (LATE_CHANGE, control.sampling != sampling),
                    (NO_EARLY_ANSWER, control.end_thinking),
                ):
                    if applies and text not in told:
                        told.add(text)
                        yield Notice(text)
                if isinstance(chunk, Notice):
                    yield chunk
                elif chunk:
                    yield from answer.take(chunk)
                if answer.stopped:
                    return

    def _chunks(self, body: dict[str, Any]) -> Generator[Chunk | Notice | None]:
        """A field that the server refuses by name is left out, and the request is made again."""
        refused = self._refused_fields
        while True:
            sent = {key: value for key, value in body.items() if key not in refused}
            try:
                with closing(exchange(self._endpoint, "/chat/completions", sent)) as lines:
                    yield from read_chunks(lines, self._endpoint)
                return
            except faults.Refused as refusal:
                if not (blamed := payload.blamed_fields(sent, refusal.said)):
                    raise
                refused = refused | blamed
                # These never vary. Any other field may have been refused for its value alone, so it is tried again.
                self._refused_fields |= blamed & {"logprobs", "top_logprobs", "stream_options"}
                yield Notice(f"{self._endpoint.host} refused {', '.join(sorted(blamed))}, so this reply goes without.")

    def _once(self, text: str) -> Iterator[Notice]:
        if text not in self._told:
            self._told.add(text)
            yield Notice(text)


def _reason(answer: Answer, control: Control) -> FinishReason:
    if control.cancelled and not (answer.stopped or answer.finish_reason):
        return "cancelled"
    return "length" if answer.finish_reason == "length" and not answer.stopped else "stop"
