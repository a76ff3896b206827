"""The model picker."""

from collections.abc import Callable, Sequence

from chatui.app.dialogs.choosing import ListDialog
from chatui.app.picker import sources
from chatui.app.widgets.choices import Choice, matching


class ModelPicker(ListDialog[str]):
    def __init__(self, on_choose: Callable[[str], None], recent: Sequence[str], title: str = "Choose a model") -> None:
        """`recent` names the models that were used lately, the latest first."""
        present = sources.on_disk(recent)
        self._listed = [*present, *sources.suggested(present)]
        names = [choice.value for choice in self._listed]
        start = next(names.index(name) for name in (*recent, sources.SUGGESTIONS[0][0]) if name in names)
        super().__init__(
            title,
            on_choose,
            start=start,
            placeholder="Filter, or type a Hugging Face id or a path",
            hints=[("enter", "load", "enter")],
        )

    def find(self, query: str) -> Sequence[Choice[str]]:
        text = query.strip()
        found = matching(self._listed, text)
        if exact := [choice for choice in found if choice.value == text]:
            return exact
        if not text:
            return found
        # A whole id or path must not be taken for a listed model that merely has its letters.
        is_part = "/" not in text or (not text.startswith((".", "/", "~")) and any(text in one.label for one in found))
        return [*found, sources.typed(text)] if is_part else [sources.typed(text), *found]
