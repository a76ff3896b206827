"""A loaded model: an engine, with all that turns messages into a streamed reply."""

import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Self

from chatui.engines.core.contract import Engine, EngineInfo
from chatui.engines.core.conversation import Control, Event, Prompt, Request
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import Sampling, expect
from chatui.engines.core.progress import Notice
from chatui.engines.generation.loop import Generation
from chatui.engines.generation.prefix_cache import Memory
from chatui.engines.generation.running_reply import IsCancelled, RunningReply
from chatui.engines.generation.saved_states import WORTH_TOKENS
from chatui.engines.text.clock import Clock
from chatui.engines.text.prompt import build_prompt
from chatui.engines.text.stream import TextStream
from chatui.engines.text.template import ChatTemplate, named_template
from chatui.engines.text.tokenizer import Tokenizer

_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<turn|>", "<|end_of_text|>")


class Model:
    """Generates one reply at a time. Any thread may call it."""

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
    ) -> None:
        self.name = name
        self.engine = engine
        self.engine_reason = engine_reason
        self.tokenizer = tokenizer
        self.template = template
        self.end_ids = end_ids
        self.defaults = defaults
        self._memory = Memory(engine, states_folder)
        self._running: RunningReply | None = None
        self._lock = threading.RLock()
        self._told: set[str] = set()
        self._closed = False

    @property
    def info(self) -> EngineInfo:
        return self.engine.info

    @property
    def can_switch_thinking(self) -> bool:
        return self.template.can_switch_thinking

    def may_reclassify(self, request: Request) -> bool:
        """Whether text that streams as the answer is likely enough to turn out to be reasoning."""
        return False

    def prompt(self, request: Request) -> Prompt:
        """Exactly what `generate` would give the model."""
        expect("request", request, Request, "a Request")
        template = self._template_for(request)

        def at(clock: Clock) -> Prompt:
            return build_prompt(request, template, self.tokenizer, self.info.context, clock)

        # A template may print the date, near the start. A chat keeps its old one while that keeps its cache.
        times = [message.prompt_time for message in request.messages if message.prompt_time is not None]
        earlier = at(clock := Clock(times[-1] if times else None))
        if not times or clock.is_current():
            return earlier
        current = at(Clock())
        saves_work = self._memory.covered(earlier.ids) > self._memory.covered(current.ids) + WORTH_TOKENS
        return earlier if saves_work else current

    def generate(self, request: Request, control: Control | None = None) -> Iterator[Event]:
        """Stream a reply, whose last event is a `Reply`. An earlier reply that is still unfinished ends here."""
        steering = control or Control(self.defaults)
        expect("request", request, Request, "a Request")
        expect("control", steering, Control, "a Control")
        expect("control.sampling", steering.sampling, Sampling, "a Sampling")
        with self._idle():
            self._running = RunningReply(partial(self._events, request, steering), steering, self._lock)
            return self._running.events()

    def save_state(self, owner: str = "") -> None:
        """Keep the KV cache on disk, where the engine allows, so that a long chat resumes at once after a restart.

        `owner` is the id of a saved chat, with which the state is then deleted.
        """
        with self._lock:
            if not self._closed:
                self._memory.save(owner)

    def recall_state(self, request: Request) -> None:
        """Read now the saved KV cache that a reply to this conversation will need. `generate` would do it itself."""
        with self._idle():
            if not self._closed:
                self._memory.recall(self.prompt(request).ids)

    def close(self) -> None:
        with self._idle():
            if not self._closed:
                self._closed = True
                self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _events(self, request: Request, control: Control, is_cancelled: IsCancelled) -> Generator[Event]:
        if self._closed:
            raise ChatuiError(f"{self.name} is closed. Load it again.")
        template, prompt = self._template_for(request), self.prompt(request)
        self._check_ids((*prompt.ids, *request.resume_ids))
        for text in prompt.notices:
            if text not in self._told:
                self._told.add(text)
                yield Notice(text)
        controls = self.tokenizer.controls
        ends = [*(end for end in _TURN_ENDS if end in template.source), *template.stops]
        turn_ends = {controls[end] for end in ends if end in controls}
        # A model without a token for the end of a turn spells it out, as byte models do.
        spelled = [end for end in ends if end not in controls and not request.ignore_eos]
        stream = TextStream(self.tokenizer, prompt, (*request.stop, *spelled), continues=template.is_plain)
        yield from Generation(
            self._memory, self.tokenizer, stream, self.end_ids | turn_ends, prompt, request, control, is_cancelled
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

    @contextmanager
    def _idle(self) -> Iterator[None]:
        """End the running reply, on whichever thread, and keep the engine from starting another meanwhile."""
        if running := self._running:
            running.is_ended = True  # Its thread then lets go of the lock soon.
        with self._lock:
            if self._running:
                self._running.end()
                self._running = None
            yield
