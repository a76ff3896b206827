"""The streaming parser that splits a reply into reasoning and answer."""

from chatui.engines.core.events import Text
from chatui.engines.core.messages import ReasoningTags
from chatui.engines.text.output_formats import COMMON, OutputFormat
from chatui.engines.text.special_tokens import REASONING_TAGS
from chatui.engines.text.stops import partial_match


def default_tags(opening: str) -> ReasoningTags:
    """For a message that does not say how its model wrote them."""
    if opening == "[THINK]":
        return ReasoningTags(opening, REASONING_TAGS[opening])
    return ReasoningTags(f"{opening}\n", f"\n{REASONING_TAGS[opening]}\n\n")


def open_block(prompt: str, output_format: OutputFormat = COMMON) -> str:
    """The opening tag that `prompt` ends with, and the whitespace after it."""
    bare = prompt.rstrip()
    return next((tag + prompt[len(bare) :] for tag in output_format.reasoning_tags if bare.endswith(tag)), "")


class ReasoningSplitter:
    """A block counts only at the very start of a reply, or where the prompt has `opened` it.

    Its tags, and the whitespace beside them, are not part of either text. They are kept in `tags`.
    """

    def __init__(self, opened: str = "", output_format: OutputFormat = COMMON, *, enabled: bool = True) -> None:
        self._end_tags = output_format.reasoning_tags
        self._answer_starts = output_format.answer_starts if enabled else ()  # Empty once the answer has begun.
        self.end_tag = self._end_tags[opened.rstrip()] if opened and enabled else None
        """Set while inside a reasoning block."""
        self.tags: ReasoningTags | None = None
        """Set once the answer has begun after a block."""
        self._opening, self._closing = opened, ""
        self._may_open = enabled
        self._has_reasoning = False
        self._may_repeat = ""  # The closing tag: after a tool's result, SmolLM3 writes it twice.
        self._held = ""

    @property
    def expects_markup(self) -> bool:
        """False once nothing but the answer can follow."""
        return self._may_open or self.end_tag is not None or bool(self._answer_starts)

    def push(self, text: str) -> list[Text]:
        text, self._held = self._held + text, ""
        if self._may_open:
            start = text.lstrip()
            if opening := next((tag for tag in self._end_tags if start.startswith(tag)), None):
                before, _, text = text.partition(opening)
                self._opening, self.end_tag = self._opening + before + opening, self._end_tags[opening]
            elif any(tag.startswith(start) for tag in self._end_tags):
                self._held = text
                return []
            self._may_open = False
        if self.end_tag is None:
            return self._answer(text)
        if not self._has_reasoning:
            whitespace, text = _split_whitespace(text)
            self._opening += whitespace
            self._has_reasoning = bool(text)
        reasoning, closed, rest = text.partition(self.end_tag)
        if not closed:
            reasoning = text[: len(text) - partial_match(text, self.end_tag)]
        shown = reasoning.rstrip()
        pieces = [Text(shown, is_reasoning=True)] if shown else []
        if not closed:
            self._held = text[len(shown) :]
            return pieces
        self._closing, self._may_repeat, self.end_tag = reasoning[len(shown) :] + closed, closed, None
        return pieces + self._answer(rest)

    def finish(self) -> list[Text]:
        held, self._held = self._held, ""
        if self.end_tag is None:
            is_markup = held.strip() and any(start.startswith(held.lstrip()) for start in self._answer_starts)
            return [Text(held)] if held and not (is_markup and self._closing) else []
        return [Text(held.rstrip(), is_reasoning=True)] if held.strip() else []

    def _answer(self, text: str) -> list[Text]:
        if self._answer_starts:
            whitespace, rest = _split_whitespace(text)
            if start := next((start for start in self._answer_starts if rest.startswith(start)), None):
                text = rest.removeprefix(start)
                self._closing += whitespace + start if self._closing else ""
            elif any(start.startswith(rest) for start in self._answer_starts):
                self._held = text
                return []
            self._answer_starts = ()
        if self._closing and not self.tags:
            whitespace, text = _split_whitespace(text)
            self._closing += whitespace
            if self._may_repeat and text.startswith(self._may_repeat):
                repeated, self._may_repeat = self._may_repeat, ""
                self._closing += repeated
                return self._answer(text.removeprefix(repeated))
            if self._may_repeat.startswith(text):
                self._held = text
                return []
            self.tags = ReasoningTags(self._opening, self._closing)
        return [Text(text)] if text else []


def _split_whitespace(text: str) -> tuple[str, str]:
    rest = text.lstrip()
    return text[: len(text) - len(rest)], rest
