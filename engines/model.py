"""`LocalModel`: an engine, with the tokenizer, template and scheduler that turn messages into streamed replies."""

from collections.abc import Iterator
from pathlib import Path

from chatui.engines.core import model as protocol
from chatui.engines.core.contract import BatchEngine, Engine, EngineInfo
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import Event
from chatui.engines.core.messages import Control, Prompt, Request, Submission
from chatui.engines.core.model import Ability
from chatui.engines.core.options import Sampling
from chatui.engines.core.pictures import Picture, Vision
from chatui.engines.core.validation import expect
from chatui.engines.generation.loop import GenerationLoop
from chatui.engines.generation.prefix_cache import PrefixCache
from chatui.engines.generation.reply_output import ReplyOutputs
from chatui.engines.generation.reply_runner import Events, IsCancelled, ReplyRunner, Take
from chatui.engines.generation.saved_states import MIN_SAVED_TOKENS
from chatui.engines.generation.scheduler import Scheduler
from chatui.engines.generation.single_sequence import SingleSequence
from chatui.engines.generation.speculation import draft_sources
from chatui.engines.text.clock import Clock
from chatui.engines.text.pictures import CANNOT_SEE
from chatui.engines.text.prompt import build_prompt
from chatui.engines.text.template import ChatTemplate, named_template
from chatui.engines.text.tokenizer import Tokenizer


class LocalModel(protocol.Model):
    def __init__(
        self,
        *,
        name: str,
        engine: Engine,
        engine_reason: str,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        end_ids: frozenset[int],
        defaults: Sampling,
        states_folder: Path | None = None,
        draft_engine: BatchEngine | None = None,
        vision: Vision | None = None,
        longest_context: int = 0,
    ) -> None:
        self.vision, self.longest_context = vision, longest_context
        self.name = name
        self.engine = engine
        self.engine_reason = engine_reason
        self._tokenizer = tokenizer
        self.template = template
        self.end_ids = end_ids
        self.defaults = defaults
        batch_engine = engine if isinstance(engine, BatchEngine) else SingleSequence(engine)
        self.prefix_cache = PrefixCache(batch_engine, states_folder)
        self._scheduler = Scheduler(batch_engine, self.prefix_cache)
        self._draft_engine = draft_engine
        self._draft_sources = draft_sources(batch_engine, draft_engine)
        self._replies = ReplyRunner(name)
        self._outputs = ReplyOutputs(tokenizer, engine.info.vocab_size)

    @property
    def info(self) -> EngineInfo:
        return self.engine.info

    @property
    def abilities(self) -> Ability:
        abilities = Ability.LOCAL | Ability.LIVE_SAMPLING | Ability.CONTINUE
        if self.template.can_switch_thinking:
            abilities |= Ability.THINKING_SWITCH
        if self.template.takes_reasoning_effort:
            abilities |= Ability.REASONING_EFFORT
        if self.info.parallel > 1:
            abilities |= Ability.BATCH
        if self.vision:
            abilities |= Ability.PICTURES
        return abilities

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def may_reclassify(self, request: Request) -> bool:
        return False

    def picture_tokens(self, picture: Picture, detail: str) -> int:
        if not self.vision:
            raise ChatuiError(CANNOT_SEE)
        return self.vision.layout(picture, detail).tokens

    def prompt(self, request: Request) -> Prompt:
        expect("request", request, Request, "a Request")
        template = self._template_for(request)

        def at(clock: Clock) -> Prompt:
            return build_prompt(request, template, self.tokenizer, self.info.context, clock, self.vision)

        # A template may print the date, near the start. A chat keeps its old date if that saves a prefill.
        times = [message.prompt_time for message in request.messages if message.prompt_time is not None]
        earlier = at(clock := Clock(times[-1] if times else None))
        if not times or clock.is_current():
            return earlier
        current = at(Clock())
        covered = self.prefix_cache.covered
        saves_work = covered(earlier.cache_ids) > covered(current.cache_ids) + MIN_SAVED_TOKENS
        return earlier if saves_work else current

    def generate(self, request: Request, control: Control | None = None) -> Iterator[Event]:
        return self._replies.start(self._events, Submission(request, control or Control(self.defaults)))

    def generate_from(self, take: Take) -> Iterator[tuple[Submission, Event | Exception]]:
        return self._replies.start_many(self._events, take, self.info.parallel)

    def save_state(self, owner: str = "") -> None:
        with self._replies.lock:
            if not self._replies.is_closed:
                self.prefix_cache.save(owner)

    def recall_state(self, request: Request) -> None:
        with self._replies.lock:
            if not self._replies.is_closed:
                self.prefix_cache.recall(self.prompt(request).cache_ids)

    def close(self) -> None:
        with self._replies.idle():
            if not self._replies.is_closed:
                self._replies.is_closed = True
                self.prefix_cache.clear()
                self.engine.close()
                if self._draft_engine:
                    self._draft_engine.close()
                if self.vision:
                    self.vision.close()

    def _events(self, submission: Submission, is_cancelled: IsCancelled) -> Events:
        request = submission.request
        self._check_ids(request.prompt_ids)
        template, prompt = self._template_for(request), self.prompt(request)
        if request.prompt_logprobs and (prompt.pictures or request.resume_ids):
            raise ChatuiError("prompt_logprobs goes with neither pictures nor resume_ids. Remove one.")
        self._check_ids((*prompt.ids, *request.resume_ids))
        stream, end_ids, grammar = self._outputs.for_reply(request, template, prompt, self.end_ids)
        for text in (*prompt.notices, *(grammar.notices if grammar else ())):
            yield from self._replies.notice_once(text)
        yield from GenerationLoop(
            self._scheduler,
            self.tokenizer,
            stream,
            end_ids,
            prompt,
            submission,
            is_cancelled,
            self._draft_sources,
            grammar,
        ).run()

    def _template_for(self, request: Request) -> ChatTemplate:
        name = "plain" if request.raw else request.template
        return named_template(name) if name else self.template

    def _check_ids(self, ids: tuple[int, ...]) -> None:
        size = self.info.vocab_size
        if (unknown := next((token for token in ids if not 0 <= token < size), None)) is not None:
            raise ChatuiError(
                f"Token {unknown} is outside the model's vocabulary of {size:,}. "
                "Check that the tokenizer belongs to this model."
            )


def require_local(model: protocol.Model) -> LocalModel:
    """For work on logits, such as a benchmark."""
    if not isinstance(model, LocalModel):
        raise ChatuiError("A server gives text and no logits, so this works only with a local model.")
    return model
