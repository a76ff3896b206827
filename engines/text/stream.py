"""A reply's text as it streams: whole characters, split into reasoning and answer, ended at a stop string."""

from collections.abc import Sequence

from chatui.engines.core.events import Text
from chatui.engines.core.messages import Prompt, ReasoningTags
from chatui.engines.text.detokenizer import REPLACEMENT, Detokenizer
from chatui.engines.text.reasoning import ReasoningSplitter
from chatui.engines.text.special_tokens import REASONING_TAGS
from chatui.engines.text.stops import StopMatcher
from chatui.engines.text.tokenizer import Tokenizer

_MAX_TOKENS_PER_CHARACTER = 8


class TextStream:
    """Turns raw text into events, and keeps what it has emitted. Stop strings apply to the answer alone.

    `opened` is as in `Prompt`. With `continues`, the reply continues the prompt's text, and has no reasoning block.
    """

    def __init__(self, stops: Sequence[str], opened: str = "", *, continues: bool = False) -> None:
        self._splitter = ReasoningSplitter(opened, enabled=not continues)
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

    def resume(self, text: str) -> list[Text | ReasoningTags]:
        """Take the start of a reply that was accepted before, so stop strings do not apply to it."""
        return self._record(self._splitter.push(text))

    def push(self, text: str) -> list[Text | ReasoningTags]:
        return self._record(self._before_stop(self._splitter.push(text)))

    def push_reasoning(self, text: str) -> list[Text | ReasoningTags]:
        """Take text that is already known to be reasoning."""
        return self._record([Text(text, is_reasoning=True)])

    def finish(self) -> list[Text | ReasoningTags]:
        """Emit what was held back as the possible start of a tag or a stop string."""
        return self._record([*self._before_stop(self._splitter.finish()), Text(self._stops.finish())])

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


class TokenStream:
    """Detokenizes a reply into `output`. Special tokens are left out of it, except the reasoning tags."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str], *, continues: bool) -> None:
        spellings = [tag for pair in REASONING_TAGS.items() for tag in pair]
        tags = {token for text, token in tokenizer.controls.items() if any(tag.startswith(text) for tag in spellings)}
        self._hidden = tokenizer.special_ids - tags
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, _decodable_tail(prompt.ids, tokenizer) if continues else ())
        self.output = TextStream(stops, prompt.opened, continues=continues)

    def resume(self, ids: Sequence[int]) -> list[Text | ReasoningTags]:
        return self.output.resume("".join(self._detokenizer.push(token) for token in ids if token not in self._hidden))

    def push(self, token: int) -> tuple[str, list[Text | ReasoningTags]]:
        """The token's own text, as `Token.text` has it, and the events that it brings."""
        if token in self._hidden:
            return self._tokenizer.piece(token), []
        text = self._detokenizer.push(token)
        return text, self.output.push(text)

    def finish(self) -> list[Text | ReasoningTags]:
        return self.output.push(self._detokenizer.finish()) + self.output.finish()


def _decodable_tail(ids: Sequence[int], tokenizer: Tokenizer) -> Sequence[int]:
    """A prompt may end in a character of several tokens. Starting inside it would spoil the bytes that follow."""
    for length in range(1, _MAX_TOKENS_PER_CHARACTER + 1):
        if REPLACEMENT not in tokenizer.decode(ids[-length:]):
            return ids[-length:]
    return ()
