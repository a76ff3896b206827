"""A message's attachments and tool calls, as rows."""

import os
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.store.records import Attachment, Call
from chatui.app.tui.toolkit.rows import Row, Span, clipped, paragraph
from chatui.engines.core.errors import ChatuiError

_PREVIEW_COLUMNS, _PREVIEW_ROWS = 32, 8
_OUTCOME_STYLES = {"done": "good", "failed": "bad", "running": "accent"}


def attachment_rows(attachments: Sequence[Attachment], width: int, *, unfolded: bool) -> list[Row]:
    """Unfolded, a folder lists its files, and an excerpt shows its text."""
    rows: list[Row] = []
    for mention, run in groupby(attachments, key=lambda one: "" if one.picture else one.mention):
        files = list(run)
        if mention:
            cut = sum(bool(one.taken) for one in files)
            about = formatting.count(len(files), "file") + (f", {cut:,} not whole" if cut else "")
            rows.append(_heading(mention, f"{'▾' if unfolded else '▸'} {about}", "fold"))
        for attachment in files if unfolded or not mention else ():
            rows += _file_rows(attachment, width, unfolded)
    return rows


def _file_rows(attachment: Attachment, width: int, unfolded: bool) -> list[Row]:
    if attachment.picture:
        about, preview = _preview(attachment, min(width, _PREVIEW_COLUMNS))
        return [_heading(attachment.name, about), *preview]
    if attachment.taken:
        heading = _heading(attachment.name, f"{'▾' if unfolded else '▸'} {attachment.taken}", "fold")
        return [heading, *(_quoted(attachment.text, width) if unfolded and attachment.text else ())]
    return [_heading(attachment.name, formatting.count(len(attachment.text.splitlines()), "line"))]


def _heading(name: str, about: str, action: str = "") -> Row:
    return Span(f"+ {one_line(name)}", "second", action), Span(f"  {about}", "muted", action)


def _quoted(text: str, width: int) -> list[Row]:
    return [(Span("│ ", "faint"), *row) for row in paragraph(text, width - 2, "muted")]


@lru_cache(64)
def _preview(attachment: Attachment, columns: int) -> tuple[str, list[Row]]:
    """A cell shows two pixels, one above the other. That works in every terminal, in tmux and over SSH."""
    try:
        image = attachment.as_picture().image()
    except ChatuiError:
        return "damaged", []
    about = f"{image.width} × {image.height}"
    if os.environ.get("NO_COLOR"):
        return about, []
    image.thumbnail((columns, 2 * _PREVIEW_ROWS))
    pixels, width = image.tobytes(), image.width

    def colour(x: int, y: int) -> str:
        at = 3 * (min(y, image.height - 1) * width + x)
        return f"#{pixels[at : at + 3].hex()}"

    def cell(x: int, y: int) -> Span:
        return Span("▀", f"{colour(x, y)} on-{colour(x, y + 1)}")

    return about, [tuple(cell(x, y) for x in range(width)) for y in range(0, image.height, 2)]


def call_rows(calls: Sequence[Call], running: str | None, width: int, *, unfolded: bool) -> list[Row]:
    """`running` is the id of the call that is under way."""
    rows: list[Row] = []
    for call in calls:
        outcome = "running" if call.id == running else call.outcome
        name = Span(f"{'▾' if unfolded else '▸'} {one_line(call.name)} ", "second", "fold")
        arguments = Span("" if unfolded else one_line(call.arguments_text, width), "muted", "fold")
        left = clipped([name, arguments], width - len(outcome) - 3)
        rows.append((*left, Span(" · ", "faint"), Span(outcome, _OUTCOME_STYLES.get(outcome, "muted"), "fold")))
        if unfolded:
            rows += _quoted("\n\n".join(filter(None, [call.arguments_text, call.result])), width)
    return rows
