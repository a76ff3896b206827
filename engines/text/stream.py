"""A reply's tokens as text: whole characters, split into reasoning and answer, ended at a stop string."""

from collections.abc import Sequence

from chatui.engines.core.events import Text
from chatui.engines.core.messages import Prompt, ReasoningTags
from chatui.engines.text.detokenizer import REPLACEMENT, Detokenizer
from chatui.engines.text.reasoning import TAGS, ReasoningSplitter
from chatui.engines.text.stops import StopMatcher
from chatui.engines.text.tokenizer import Tokenizer


class TextStream:
    """With `continues`, the reply is more of the prompt's own text, and has no reasoning block."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str], *, continues: bool) -> None:
        spellings = [tag for pair in TAGS.items() for tag in pair]
        tags = {token for text, token in tokenizer.controls.items() if any(tag.startswith(text) for tag in spellings)}
        self._hidden = tokenizer.special_ids - tags
        # A prompt may end in a character of several tokens, whose last alone would spoil the bytes after it.
        tails = (prompt.ids[-length:] for length in range(1, 9)) if continues else ()
        before = next((tail for tail in tails if REPLACEMENT not in tokenizer.decode(tail)), ())
        self._detokenizer = Detokenizer(tokenizer, before)
        self._splitter = ReasoningSplitter(prompt.opened, enabled=not continues)
        self._stops = StopMatcher(stops)
        self._answer: list[str] = []
        self._reasoning: list[str] = []
        self.reasoning_tags: ReasoningTags | None = None

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def reasoning_end(self) -> str | None:
        """The tag that would close the open reasoning block, if there is one."""
        return self._splitter.end_tag

    @property
    def text(self) -> str:
        return "".join(self._answer)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    def resume(self, ids: Sequence[int]) -> list[Text | ReasoningTags]:
        """Take the start of a reply that was accepted before, so stop strings do not apply to it."""
        text = "".join(self._detokenizer.push(token) for token in ids if token not in self._hidden)
        return self._record(self._splitter.push(text))

    def push(self, token: int) -> list[Text | ReasoningTags]:
        if token in self._hidden:
            return []
        return self._record(self._before_stop(self._splitter.push(self._detokenizer.push(token))))

    def finish(self) -> list[Text | ReasoningTags]:
        held = self._splitter.push(self._detokenizer.finish()) + self._splitter.finish()
        return self._record([*self._before_stop(held), Text(self._stops.finish())])

    def _before_stop(self, pieces: list[Text]) -> list[Text]:
        return [piece if piece.is_reasoning else Text(self._stops.push(piece.text)) for piece in pieces]

    def _record(self, pieces: list[Text]) -> list[Text | ReasoningTags]:
        for piece in pieces:
            (self._reasoning if piece.is_reasoning else self._answer).append(piece.text)
        events: list[Text | ReasoningTags] = [piece for piece in pieces if piece.text]
        if self._splitter.tags and not self.reasoning_tags:
            self.reasoning_tags = self._splitter.tags
            events.append(self.reasoning_tags)
        return events
