"""The picker's list. A model's facts are asked for only once its row is in view."""

from collections.abc import Callable, Sequence

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.session.model_slot import ModelSlot
from chatui.app.tui.picker.downloads import DownloadBar
from chatui.app.tui.picker.items import Item, ModelFacts
from chatui.app.tui.picker.model_info import ModelInfo
from chatui.app.tui.toolkit.choice_list import Choice, ChoiceList
from chatui.app.tui.toolkit.rows import Row, Span
from chatui.engines.planning.estimates import expected_plan

_FORMAT_FITS_FROM = 70


class ModelList(ChoiceList[Item]):
    def __init__(self, info: ModelInfo, downloads: DownloadBar, slot: ModelSlot, on_move: Callable[[], None]) -> None:
        super().__init__("Nothing matches.")
        self._info = info
        self._downloads = downloads
        self._slot = slot
        self._on_move = on_move

    @property
    def item(self) -> Item | None:
        return self.current.value if self.current else None

    def fill(self, items: Sequence[Item], wanted: Sequence[str | None], *, in_place: bool) -> None:
        """The first of the `wanted` names that is there becomes the chosen row."""
        indices = {item.name: index for index, item in reversed(list(enumerate(items)))}
        fallback = min(self.index, max(len(items) - 1, 0)) if in_place else 0
        self.index = next((indices[name] for name in wanted if name in indices), fallback)
        self.choices = [Choice(item, "", group=item.group) for item in items]
        self._top = min(self._top, self.index) if in_place else 0
        self.redraw()

    def move(self, key: str) -> bool:
        moved = super().move(key)
        if moved:
            self._on_move()
        return moved

    def label(self, choice: Choice[Item], is_current: bool) -> Span:
        item = choice.value
        if is_current:
            return Span(one_line(item.label), "bold")
        opens_more = item.action is not None and item.label.endswith("…")
        return Span(one_line(item.label), "accent" if opens_more else "")

    def detail(self, choice: Choice[Item], width: int) -> Row:
        item = choice.value
        facts = self._info.facts(item, online=False)
        size = Span(f"{formatting.size(facts.size):>9} " if facts.size else " ", "muted")
        if state := self._state(item, facts):
            return state, size
        if item.note or not facts.size:
            return Span(one_line(item.note, width // 2), "muted"), size
        count = formatting.magnitude(facts.profile.parameters) if facts.profile.parameters else ""
        kind = f"  {one_line(facts.format.replace('GGUF ', ''), 11):<11}" if width >= _FORMAT_FITS_FROM else ""
        return Span(f"{count:>4}{kind}", "muted"), size

    def _state(self, item: Item, facts: ModelFacts) -> Span | None:
        if download := self._downloads.running.get(item.name):
            return Span(f"downloading {download.share:.0%}", "accent")
        if item.name == self._slot.name and not item.action:
            return Span("in use", "good")
        if item.local and not item.local.complete:
            return Span("incomplete", "warn")
        if item.local and (facts.fault or (facts.profile.reason and not facts.profile.engine)):
            return Span("unreadable" if facts.fault else "not supported", "bad")
        if facts.profile.sizes and (machine := self._info.machine()):
            needed = expected_plan(facts.profile, machine, self._info.options(item.name))
            if needed and not needed.fits:
                return Span("too large", "warn")
        return None
