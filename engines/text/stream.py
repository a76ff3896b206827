"""A reply's text as it streams: whole characters, split into reasoning and answer, ended at a stop string."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from chatui.engines.core.events import Text
from chatui.engines.core.messages import ReasoningTags
from chatui.engines.core.tools import ToolCall
from chatui.engines.text.detokenizer import REPLACEMENT, Detokenizer
from chatui.engines.text.output_formats import COMMON, OutputFormat
from chatui.engines.text.reasoning import ReasoningSplitter
from chatui.engines.text.stops import StopMatcher
from chatui.engines.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from chatui.engines.text.tools.splitter import CallSplitter

_MAX_TOKENS_PER_CHARACTER = 8
Piece = Text | ToolCall | ReasoningTags


class TextStream:
    """Turns raw text into events, and keeps what it has emitted. Stop strings apply to the answer alone.

    `opened` is as in `Prompt`. Unless it `may_reason`, the reply has no reasoning block.
    """

    def __init__(
        self,
        stops: Sequence[str],
        opened: str = "",
        output_format: OutputFormat = COMMON,
        *,
        may_reason: bool = True,
        calls: CallSplitter | None = None,
    ) -> None:
        self.format = output_format
        self._splitter = ReasoningSplitter(opened, output_format, enabled=may_reason)
        self.calls = calls
        self.tool_calls: list[ToolCall] = []
        skipped = calls.format.skipped if calls else ()
        self._stops = StopMatcher((*stops, *(end for end in output_format.answer_ends if end not in skipped)))
        self._answer: list[str] = []
        self._reasoning: list[str] = []
        self.reasoning_tags: ReasoningTags | None = None

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def stop_string(self) -> str:
        return self._stops.found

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

    def resume(self, text: str) -> list[Piece]:
        """Take the start of a reply that was accepted before, so stop strings do not apply to it."""
        return self._record(self._with_calls(self._splitter.push(text)))

    def push(self, text: str) -> list[Piece]:
        return self._record(self._before_stop(self._with_calls(self._splitter.push(text))))

    def push_reasoning(self, text: str) -> list[Piece]:
        """Take text that is already known to be reasoning."""
        return self._record([Text(text, is_reasoning=True)])

    def finish(self) -> list[Piece]:
        """Emit what was held back as the possible start of a tag or a stop string."""
        pieces = [*self._with_calls(self._splitter.finish()), *(self.calls.finish() if self.calls else ())]
        return self._record([*self._before_stop(pieces), Text(self._stops.finish())])

    def _with_calls(self, pieces: list[Text]) -> Sequence[Text | ToolCall]:
        if not (calls := self.calls):
            return pieces
        return [part for piece in pieces for part in ([piece] if piece.is_reasoning else calls.push(piece.text))]

    def _before_stop(self, pieces: Sequence[Text | ToolCall]) -> list[Text | ToolCall]:
        return [
            piece if isinstance(piece, ToolCall) or piece.is_reasoning else Text(self._stops.push(piece.text))
            for piece in pieces
        ]

    def _record(self, pieces: Sequence[Text | ToolCall]) -> list[Piece]:
        for piece in pieces:
            if isinstance(piece, ToolCall):
                self.tool_calls.append(piece)
            else:
                (self._reasoning if piece.is_reasoning else self._answer).append(piece.text)
        events: list[Piece] = [piece for piece in pieces if isinstance(piece, ToolCall) or piece.text]
        if self._splitter.tags and not self.reasoning_tags:
            self.reasoning_tags = self._splitter.tags
            events.append(self.reasoning_tags)
        return events


class TokenStream:
    """Detokenizes a reply into `output`. Special tokens are left out of it, except those that the parser needs."""

    def __init__(self, tokenizer: Tokenizer, output: TextStream, continued: Sequence[int] = ()) -> None:
        """`continued` is the prompt, if the reply goes on from its text."""
        of_calls = output.calls.format.markup if output.calls else ()

        def hidden_beside(markup: Sequence[str]) -> frozenset[int]:
            texts = (*markup, *of_calls)
            needed = {token for text, token in tokenizer.controls.items() if any(text in each for each in texts)}
            return tokenizer.special_ids - needed

        self._hidden_before_answer = hidden_beside(output.format.markup)
        self._hidden_in_answer = hidden_beside((*COMMON.markup, *output.format.answer_ends))
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, _decodable_tail(continued, tokenizer))
        self.output = output

    def resume(self, ids: Sequence[int]) -> list[Piece]:
        output = self.output
        if output.calls:  # Whether a token shows depends on whether a call is open.
            texts = (self._detokenizer.push(token) for token in ids if not self._is_hidden(token))
            return [piece for text in texts for piece in output.resume(text)]
        shown = (token for token in ids if token not in self._hidden_before_answer)
        return output.resume("".join(map(self._detokenizer.push, shown)))

    def push(self, token: int) -> tuple[str, list[Piece]]:
        """The token's own text, as `Token.text` has it, and the events that it brings."""
        if self._is_hidden(token):
            return self._tokenizer.piece(token), []
        text = self._detokenizer.push(token)
        return text, self.output.push(text)

    def _is_hidden(self, token: int) -> bool:
        output = self.output
        if output.calls and output.calls.open_call is not None:
            return False
        return token in (self._hidden_before_answer if output.expects_markup else self._hidden_in_answer)

    def finish(self) -> list[Piece]:
        return self.output.push(self._detokenizer.finish()) + self.output.finish()


def _decodable_tail(ids: Sequence[int], tokenizer: Tokenizer) -> Sequence[int]:
    """A prompt may end in a character of several tokens. Starting inside it would spoil the bytes that follow."""
    for length in range(1, _MAX_TOKENS_PER_CHARACTER + 1):
        if REPLACEMENT not in tokenizer.decode(ids[-length:]):
            return ids[-length:]
    return ()
