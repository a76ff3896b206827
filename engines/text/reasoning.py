"""Telling a reply's reasoning from its answer while it streams."""

from chatui.engines.core.events import Text
from chatui.engines.core.messages import ReasoningTags
from chatui.engines.text.stops import partial_match

TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}


def usual_tags(opening: str) -> ReasoningTags:
    """For a message that does not say how its model wrote them."""
    if opening == "[THINK]":
        return ReasoningTags(opening, TAGS[opening])
    return ReasoningTags(f"{opening}\n", f"\n{TAGS[opening]}\n\n")


def open_block(prompt: str) -> str:
    """The opening tag that `prompt` ends with, and the blank space after it."""
    bare = prompt.rstrip()
    return next((tag + prompt[len(bare) :] for tag in TAGS if bare.endswith(tag)), "")


class ReasoningSplitter:
    """A block counts only at the very start of a reply, or where the prompt has `opened` it.

    Its tags, and the blank space beside them, are not part of either text. They are kept in `tags`.
    """

    def __init__(self, opened: str = "", *, enabled: bool = True) -> None:
        self.end_tag = TAGS[opened.rstrip()] if opened and enabled else None
        """Set while inside a reasoning block."""
        self.tags: ReasoningTags | None = None
        """Set once the answer has begun after a block."""
        self._opening, self._closing = opened, ""
        self._may_open = enabled
        self._has_thought = False
        self._held = ""

    def push(self, text: str) -> list[Text]:
        text, self._held = self._held + text, ""
        if self._may_open:
            start = text.lstrip()
            if opening := next((tag for tag in TAGS if start.startswith(tag)), None):
                before, _, text = text.partition(opening)
                self._opening, self.end_tag = self._opening + before + opening, TAGS[opening]
            elif any(tag.startswith(start) for tag in TAGS):
                self._held = text
                return []
            self._may_open = False
        if self.end_tag is None:
            return self._answer(text)
        if not self._has_thought:
            blank, text = _split_blank(text)
            self._opening += blank
            self._has_thought = bool(text)
        thought, closed, rest = text.partition(self.end_tag)
        if not closed:
            thought = text[: len(text) - partial_match(text, self.end_tag)]
        shown = thought.rstrip()
        pieces = [Text(shown, is_reasoning=True)] if shown else []
        if not closed:
            self._held = text[len(shown) :]
            return pieces
        self._closing, self.end_tag = thought[len(shown) :] + closed, None
        return pieces + self._answer(rest)

    def finish(self) -> list[Text]:
        held, self._held = self._held, ""
        if self.end_tag is None:
            return [Text(held)] if held else []
        return [Text(held.rstrip(), is_reasoning=True)] if held.strip() else []

    def _answer(self, text: str) -> list[Text]:
        if self._closing and not self.tags:
            blank, text = _split_blank(text)
            self._closing += blank
            if text:
                self.tags = ReasoningTags(self._opening, self._closing)
        return [Text(text)] if text else []


def _split_blank(text: str) -> tuple[str, str]:
    rest = text.lstrip()
    return text[: len(text) - len(rest)], rest
