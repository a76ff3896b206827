"""What the draft's attachments will cost."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.session.attachments import prepare
from chatui.app.tui.toolkit.rows import Row, Span, joined
from chatui.engines.core.errors import ChatuiError

if TYPE_CHECKING:
    from chatui.engines.model import Model


def attachment_costs(draft: str, model: Model | None) -> Row:
    """Reads and tokenizes the files, so it belongs on a thread."""
    try:
        attachments = prepare(draft).attachments
    except ChatuiError as error:
        return (Span(one_line(str(error)), "bad"),)
    spans, total = [], 0
    for attachment in attachments:
        tokens = len(model.tokenizer.encode(attachment.text)) if model else 0
        total += tokens
        cost = formatting.count(tokens, "token") if model else formatting.count(len(attachment.text), "character")
        spans.append(Span(f"+ {one_line(attachment.name.rpartition('/')[2], 30)}: {cost}", "second"))
    if model and 0 < model.info.context <= total:
        spans.insert(0, Span(f"Too long for the context of {model.info.context:,}", "bad"))
    return joined(spans)
