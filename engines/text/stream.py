"""A reply's text as it streams: whole characters, split into reasoning and answer, ended at a stop string."""

from collections.abc import Sequence

from chatui.engines.core.events import Text
from chatui.engines.core.messages import Prompt, ReasoningTags
from chatui.engines.text.detokenizer import REPLACEMENT, Detokenizer
from chatui.engines.text.output_formats import COMMON, OutputFormat
from chatui.engines.text.reasoning import ReasoningSplitter
from chatui.engines.text.stops import StopMatcher
from chatui.engines.text.tokenizer import Tokenizer

_MAX_TOKENS_PER_CHARACTER = 8


class TextStream:
    """Turns raw text into events, and keeps what it has emitted. Stop strings apply to the answer alone.

    `opened` is as in `Prompt`. With `continues`, the reply continues the prompt's text, and has no reasoning block.
    """

    def __init__(
        self, stops: Sequence[str], opened: str = "", output_format: OutputFormat = COMMON, *, continues: bool = False
    ) -> None:
        self.format = output_format
        self._splitter = ReasoningSplitter(opened, output_format, enabled=not continues)
        self._stops = StopMatcher((*stops, *output_format.answer_ends))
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
    def expects_markup(self) -> bool:
        return self._splitter.expects_markup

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
    """Detokenizes a reply into `output`. Special tokens are left out of it, except those that the parser needs."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        stops: Sequence[str],
        output_format: OutputFormat,
        *,
        continues: bool,
    ) -> None:
        def hidden_beside(markup: Sequence[str]) -> frozenset[int]:
            needed = {token for text, token in tokenizer.controls.items() if any(text in each for each in markup)}
            return tokenizer.special_ids - needed

        self._hidden_before_answer = hidden_beside(output_format.markup)
        self._hidden_in_answer = hidden_beside((*COMMON.markup, *output_format.answer_ends))
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, _decodable_tail(prompt.ids, tokenizer) if continues else ())
        self.output = TextStream(stops, prompt.opened, output_format, continues=continues)

    def resume(self, ids: Sequence[int]) -> list[Text | ReasoningTags]:
        shown = (token for token in ids if token not in self._hidden_before_answer)
        return self.output.resume("".join(map(self._detokenizer.push, shown)))

    def push(self, token: int) -> tuple[str, list[Text | ReasoningTags]]:
        """The token's own text, as `Token.text` has it, and the events that it brings."""
        if token in (self._hidden_before_answer if self.output.expects_markup else self._hidden_in_answer):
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
