"""Marks in a reply where a setting was changed while it streamed."""

import re
from collections.abc import Sequence

from msgspec import UNSET
from msgspec.structs import replace

from chatui.app.store.records import SampledToken, SettingChange
from chatui.app.tui.toolkit.rows import Row, Span

SYMBOL = "◆"
# A noncharacter of the same width holds the mark's place through Markdown and highlighting.
_PLACEHOLDER = "\ufdd0"
# After a letter or at a sentence's end, a mark cannot split a piece of Markdown's syntax.
_SAFE_PLACE = re.compile(
    r"(?<=[^\W\d_])(?=[^\W\d_]|[ ,.;:!?\n，。]|\Z)|(?<=[^\W\d_][,.;:!?，。])(?=\s|[^\x00-\xff]|\Z)"
)
_FENCE = re.compile(r"[ >]*(```|~~~)")
_SAME_DRAG_TOKENS = 40


def merge_slider_steps(changes: Sequence[SettingChange]) -> list[SettingChange]:
    """Merges the many steps of one slider drag into one change, which has the final value."""
    merged: list[SettingChange] = []
    position = 0
    for change in changes:
        near = change.position - position <= _SAME_DRAG_TOKENS
        if merged and near and merged[-1].values.keys() == change.values.keys():
            merged[-1] = replace(merged[-1], values=change.values)
        else:
            merged.append(change)
        position = change.position
    return merged


def with_placeholders(text: str, changes: Sequence[SettingChange]) -> str:
    """`text` is the answer."""
    places = (_place(text, change) for change in changes if change.reasoning_offset is UNSET)
    return _marked(text, [place for place in places if place is not None])


def reasoning_with_placeholders(text: str, changes: Sequence[SettingChange]) -> str:
    return _marked(text, [change.reasoning_offset for change in changes if change.reasoning_offset is not UNSET])


def marked_tokens(text: str, tokens: Sequence[SampledToken], changes: Sequence[SettingChange]) -> set[int]:
    """Those that a mark stands before. Where markup has moved one along in the answer, it moves as far here."""
    marked = set()
    for change in changes:
        place = _place(text, change) if change.reasoning_offset is UNSET else None
        position, skipped = change.position, len("".join(text[change.offset : place or 0].split()))
        while skipped > 0 and position < len(tokens):
            skipped -= len("".join(tokens[position].text.split()))
            position += 1
        marked.add(position)
    return marked


def _place(text: str, change: SettingChange) -> int | None:
    places = (found.start() for found in _SAFE_PLACE.finditer(text, change.offset))
    return next((at for at in places if not _is_in_markup(text, at)), None)


def _marked(text: str, places: Sequence[int]) -> str:
    for place in sorted(places, reverse=True):
        text = text[:place] + _PLACEHOLDER + text[place:]
    return text


def _is_in_markup(text: str, place: int) -> bool:
    line = text[text.rfind("\n", 0, place) + 1 : place]
    return bool(_FENCE.match(line)) or "\\" in line.rpartition(" ")[2]


def without_marks(text: str) -> str:
    return text.replace(_PLACEHOLDER, "")


def with_symbols(row: Row) -> Row:
    if not any(_PLACEHOLDER in span.text for span in row):
        return row
    spans: list[Span] = []
    for span in row:
        for number, piece in enumerate(span.text.split(_PLACEHOLDER)):
            if number:
                spans.append(Span(SYMBOL, f"{span.style} second"))
            spans.append(span._replace(text=piece))
    return tuple(spans)
