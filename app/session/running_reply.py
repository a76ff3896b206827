"""A running reply: the worker's events, written into a message."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from typing import Any

from msgspec import UNSET

from chatui.app.config import SAMPLING_OPTIONS
from chatui.app.logs import explain
from chatui.app.session.notes import Notes
from chatui.app.session.settings import REPLY_KEYS, ModelSettings
from chatui.app.store.chat import Chat, for_model, summary_start
from chatui.app.store.records import (
    Call,
    Candidate,
    ChatMessage,
    Ending,
    Generation,
    SampledToken,
    SettingChange,
    Value,
)
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import Reclassified, Reply, SamplingChanged, Started, Text, Token
from chatui.engines.core.messages import GUEST, Control, Message, ReasoningTags, Request
from chatui.engines.core.model import Ability, Model
from chatui.engines.core.options import Sampling
from chatui.engines.core.progress import Notice, Progress
from chatui.engines.core.tools import Tool, ToolCall
from chatui.engines.worker import Failed, Worker

_SUMMARY_TOKENS = 512
_MIN_LOGPROB = -99.0  # JSON has no minus infinity.


def present_values(chat: Chat, settings: ModelSettings) -> dict[str, Value]:
    """The settings that a reply in this chat gets, unless it has its own."""
    return {key: settings[key] for key in REPLY_KEYS} | {"system": chat.system}


def request_for(
    branch: Sequence[ChatMessage], settings: ModelSettings, values: Mapping[str, Any], tools: Sequence[Tool] = ()
) -> Request:
    """`values` has every key of `REPLY_KEYS`."""
    system = [Message("system", values["system"])] if values["system"] else []
    request = settings.request((*system, *for_model(branch)), values)
    return replace(request, tools=tuple(tools)) if tools and not request.raw else request


def sampling_in(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in SAMPLING_OPTIONS}


def sampled_token(token: Token, piece: Callable[[int], str]) -> SampledToken:
    candidates = [Candidate(id, piece(id), max(logprob, _MIN_LOGPROB)) for id, logprob in token.top_logprobs]
    logprob = None if token.logprob is None else max(token.logprob, _MIN_LOGPROB)
    return SampledToken(token.id, token.text, logprob, tuple(candidates))


def request_in(
    chat: Chat, branch: Sequence[ChatMessage], settings: ModelSettings, values: Mapping[str, Any], tools: Sequence[Tool]
) -> Request:
    """In a client's request, a reply is made as the client asked: with its tools, its schema and its stop strings."""
    request = request_for(branch, settings, values, tools)
    if not (served := chat.served):
        return request
    return replace(served, messages=request.messages, prompt_ids=(), prompt_logprobs=False, resume_ids=())


def _whole_if_it_fits(request: Request, model: Model) -> Request:
    """Other requests drop old turns early, to leave much room for the reply. A summary would then lack them."""
    whole, context = replace(request, truncate=False), model.info.context
    with suppress(ChatuiError):
        if len(model.prompt(whole).ids) + min(_SUMMARY_TOKENS, context // 10) <= context:
            return whole
    return request


class RunningReply:
    def __init__(
        self,
        worker: Worker,
        model: Model,
        settings: ModelSettings,
        chat: Chat,
        values: Mapping[str, Value],
        start: Sequence[SampledToken],
        tools: Sequence[Tool],
    ) -> None:
        """Answer the branch in view, with the settings `values`. The reply begins with the tokens `start`."""
        branch = chat.branch()
        request = replace(
            request_in(chat, branch, settings, values, tools), resume_ids=tuple(token.id for token in start)
        )
        self._branch = branch
        self._is_summary = bool(branch and branch[-1].asks_for_summary)
        if self._is_summary and Ability.LOCAL in model.abilities:
            request = _whole_if_it_fits(request, model)
        self._piece = cache(model.tokenizer.piece)
        self._sampling = sampling_in(values)
        self._resumed = len(start)
        self._is_steerable = Ability.LIVE_SAMPLING in model.abilities
        self.control = Control(Sampling(**self._sampling))
        self.job = worker.generate(GUEST if chat.is_temporary else chat.id, request, self.control)
        machine = {key: getattr(model.info, key) for key in ("engine", "device", "quant", "bf16", "context")}
        self.generation = Generation(model=model.name, settings={**values, **machine}, tokens=len(start))
        self.message = chat.add(ChatMessage(parent=chat.current, role="assistant", generation=self.generation))
        self.tokens = chat.tokens[self.message.id] = list(start)
        self.progress: Progress | None = None
        self.started = self.ended = self.is_thinking = False

    @property
    def was_refused(self) -> bool:
        return self.generation.ending == "error" and not self.started

    def steer(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Apply the sampling settings among `values` from the next token on. Returns those that it will follow."""
        if self.ended or not (changed := sampling_in(values)):
            return {}
        self.control.sampling = replace(self.control.sampling, **changed)
        if self.job.is_waiting:  # It will begin with these, so no event will tell of a change.
            self._sampling |= changed
            self.generation.settings |= changed
            return changed
        return changed if self._is_steerable else {}

    def absorb(self, notes: Notes) -> None:
        generation, counted = self.generation, 0
        for event in self.job.drain():
            match event:
                case Token():
                    self.tokens.append(sampled_token(event, self._piece))
                    self.progress = None
                case Text(text, is_reasoning):
                    self.is_thinking = is_reasoning
                    if is_reasoning:
                        self.message.reasoning += text
                        generation.reasoning_tokens = len(self.tokens)
                        generation.reasoning_s = self.job.last_token_at - self.job.first_token_at
                    else:
                        self.message.content += text
                case ToolCall():
                    self.message.tool_calls = [*self.message.calls, Call.of(event)]
                case ReasoningTags(opening, closing):
                    generation.reasoning_tags = opening, closing
                case Reclassified(text, reasoning):
                    self.message.content, self.message.reasoning, self.is_thinking = text, reasoning, False
                    generation.reasoning_tokens = len(self.tokens) if reasoning else 0
                    generation.reasoning_s = self.job.last_token_at - self.job.first_token_at
                case Progress():
                    self.progress = event
                case Started():
                    self.started = True
                    generation.prompt_tokens = len(event.prompt_token_ids)
                    generation.left_out = self._first_kept(event.left_out)
                    if self._is_summary and event.left_out:
                        notes.tell("The oldest messages did not fit in the context, so the summary lacks them.")
                    generation.settings["seed"] = event.seed
                    generation.prompt_time = event.prompt_time or UNSET
                case SamplingChanged():
                    self._note_change(event)
                case Notice():
                    notes.tell(event.text)
                case Reply():
                    self.message.content, self.message.reasoning = event.text, event.reasoning
                    generation.prefill_s, generation.prompt_tokens = event.prefill_s, event.counts.prompt_tokens
                    counted = event.counts.tokens
                    self.end("context" if event.context_full else event.finish_reason)
                case Failed():
                    notes.fail(explain(event.error))
                    self.end("error")
        generation.tokens = counted or len(self.tokens)
        if (elapsed := self.job.last_token_at - self.job.first_token_at) > 0:
            generation.tokens_per_s = max(generation.tokens - self._resumed - 1, 0) / elapsed

    def end(self, ending: Ending) -> None:
        self.control.cancelled = True
        if not self.ended:
            self.ended, self.is_thinking = True, False
            self.generation.ending = ending

    def _first_kept(self, left_out: int) -> int:
        """Its index in the branch. A saved message may stand for none of the model's, or for several."""
        if not left_out:
            return 0
        start = summary_start(self._branch)
        indices = [index for index, message in enumerate(self._branch[start:], start) for _ in message.for_model()]
        return indices[left_out]

    def _note_change(self, event: SamplingChanged) -> None:
        before, self._sampling = self._sampling, asdict(event.sampling)
        changed = {key: value for key, value in self._sampling.items() if value != before[key]}
        if changed:
            in_reasoning = len(self.message.reasoning) if self.is_thinking else UNSET
            self.generation.changes.append(
                SettingChange(event.position, len(self.message.content), changed, in_reasoning)
            )
