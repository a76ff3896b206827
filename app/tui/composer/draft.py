"""Keeps the composer's text and the session's draft equal, saves it, and counts what its attachments will cost."""

import asyncio
from collections.abc import Callable
from itertools import groupby

from textual.timer import Timer

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.session.attachments import prepare
from chatui.app.session.session import Session
from chatui.app.store.records import Attachment
from chatui.app.tui.composer.view import Composer
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, joined
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.model import Model

_SAVE_DELAY_S = 0.4
_COUNT_DELAY_S = 0.2


class DraftSync:
    def __init__(
        self,
        session: Session,
        composer: Composer,
        show_costs: Callable[[Row], None],
        save: Callable[[], None],
    ) -> None:
        self._session = session
        self._composer = composer
        self._show_costs = show_costs
        self._save = save
        self._synced = session.draft
        self._save_timer: Timer | None = None
        self._counted: tuple[str, int] | None = None  # The text, and the model's id: a reference would keep it alive.
        self._counting: asyncio.Task[None] | None = None

    def set(self, text: str) -> None:
        self._composer.set_text(text)
        self._store(text)

    def sync(self) -> None:
        """If both have changed, the session wins, as when it hands back a message that was refused."""
        if self._session.draft != self._synced:
            self.set(self._session.draft)
        elif (draft := self._composer.draft) != self._synced:
            self._store(draft)
        self._recount()

    def _store(self, text: str) -> None:
        self._session.draft = self._synced = text
        if self._save_timer is None:
            self._save_timer = self._composer.set_timer(_SAVE_DELAY_S, self._on_save_timer)

    def _on_save_timer(self) -> None:
        self._save_timer = None
        self._save()

    def _recount(self) -> None:
        text = self._composer.text
        if (key := (text, id(self._session.slot.model))) == self._counted:
            return
        self._counted = key
        if self._counting:
            self._counting.cancel()
        if "@" in text:
            self._counting = asyncio.create_task(self._count(text))
        else:
            self._show_costs(BLANK)

    async def _count(self, text: str) -> None:
        await asyncio.sleep(_COUNT_DELAY_S)
        self._show_costs(
            await asyncio.to_thread(
                _attachment_costs, text, self._session.slot.model, self._session.settings["picture_detail"]
            )
        )


def _attachment_costs(draft: str, model: Model | None, picture_detail: str) -> Row:
    """Reads and tokenizes the files, so it belongs on a thread."""
    from chatui.app.attachments.excerpts import overflow

    try:
        outgoing = prepare(draft)
        spans = [Span(f"no file {one_line(name, 30)}", "warn") for name in outgoing.missing]
        for name, files in groupby(outgoing.attachments, key=lambda one: one.mention or one.name):
            short = name if "*" in name else name.rstrip("/").rpartition("/")[2]
            spans.append(Span(f"+ {one_line(short, 30)}: {_cost(list(files), model, picture_detail)}", "second"))
    except ChatuiError as error:
        return (Span(one_line(str(error)), "bad"),)
    if model and overflow(outgoing.attachments, draft, model):
        spans.insert(0, Span(f"Too long for the context of {model.info.context:,}", "bad"))
    return joined(spans)


def _cost(files: list[Attachment], model: Model | None, picture_detail: str) -> str:
    from chatui.app.attachments.excerpts import tokens_in

    text, pictures = "".join(one.text for one in files), [one.as_picture() for one in files if one.picture]
    if model is None:
        cost = formatting.count(len(pictures), "picture") if pictures else formatting.count(len(text), "character")
    else:
        tokens = tokens_in(text, model) + sum(model.picture_tokens(picture, picture_detail) for picture in pictures)
        cost = (
            formatting.count(len(pictures), "picture") if pictures and not tokens else formatting.count(tokens, "token")
        )
    return f"{len(files):,} files, {cost}" if len(files) > 1 else cost
