"""Telling a reply's reasoning from its answer while it streams."""

from chatui.engines.conversation import Text
from chatui.engines.text.stops import partial_match

TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}


class ReasoningSplitter:
    """A block counts only at the very start of a reply. Its tags, and the blank space beside them, are dropped."""

    def __init__(self, end_tag: str | None = None, *, enabled: bool = True) -> None:
        self.end_tag = end_tag if enabled else None
        """Set while inside a reasoning block."""
        self._may_open = enabled
        self._after_tag = self.end_tag is not None
        self._held = ""

    def push(self, text: str) -> list[Text]:
        text, self._held = self._held + text, ""
        if self._may_open:
            start = text.lstrip()
            if opening := next((tag for tag in TAGS if start.startswith(tag)), None):
                text, self.end_tag, self._after_tag = start[len(opening) :], TAGS[opening], True
            elif any(tag.startswith(start) for tag in TAGS):
                self._held = text
                return []
            self._may_open = False
        if self.end_tag is None:
            return self._answer(text)
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        thought, closed, rest = text.partition(self.end_tag)
        if not closed:
            thought = text[: len(text) - partial_match(text, self.end_tag)]
        thought = thought.rstrip()
        pieces = [Text(thought, is_reasoning=True)] if thought else []
        if not closed:
            self._held = text[len(thought) :]
            return pieces
        self.end_tag, self._after_tag = None, True
        return pieces + self._answer(rest)

    def finish(self) -> list[Text]:
        held, self._held = self._held, ""
        if self.end_tag is None:
            return [Text(held)] if held else []
        return [Text(held.rstrip(), is_reasoning=True)] if held.strip() else []

    def _answer(self, text: str) -> list[Text]:
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return [Text(text)] if text else []
