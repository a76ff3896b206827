"""What is asked before a message with attachments is sent."""

from collections.abc import Callable

from chatui.app import formatting
from chatui.app.attachments.mentions import refreshed
from chatui.app.safe_text import one_line
from chatui.app.session.attachments import Outgoing
from chatui.app.session.session import Session
from chatui.app.store.records import Attachment
from chatui.app.tui.toolkit.dialog import OpenDialog
from chatui.app.tui.toolkit.input_dialog import Question
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.model import Ability

Attachments = tuple[Attachment, ...]


def check_and_send(
    session: Session, open_dialog: OpenDialog, outgoing: Outgoing, send: Callable[[Outgoing], None]
) -> None:
    """`send` is called once every question has its answer, or never."""
    model = session.slot.model
    if model and Ability.PICTURES not in model.abilities and any(one.picture for one in outgoing.attachments):
        from chatui.engines.text.pictures import CANNOT_SEE

        raise ChatuiError(CANNOT_SEE)
    if outgoing.missing:
        text = f"Nothing is attached for {one_line(', '.join(f'@{name}' for name in outgoing.missing), 300)}."
        go_on = (
            "enter",
            "send it as text",
            lambda: check_and_send(session, open_dialog, outgoing._replace(missing=()), send),
        )
        open_dialog(Question("No such file", text, [go_on]))
    elif outgoing.attachments and model:
        _fit(session, open_dialog, outgoing, send)
    else:
        send(outgoing)


def _fit(session: Session, open_dialog: OpenDialog, outgoing: Outgoing, send: Callable[[Outgoing], None]) -> None:
    from chatui.app.attachments.excerpts import Excerpt, excerpts, overflow

    model = session.slot.model
    assert model
    if not (found := overflow(outgoing.attachments, session.chat.system + outgoing.text, model)):
        send(outgoing)
        return

    def take(kind: Excerpt) -> None:
        send(outgoing._replace(attachments=excerpts(outgoing.attachments, kind, outgoing.text, found.room, model)))

    def enlarge() -> None:
        session.change_settings({"context": found.needed_context})
        send(outgoing)

    answers = [("p", "best passages", lambda: take("passages")), ("s", "the start", lambda: take("start"))]
    if found.needed_context <= model.longest_context:
        answers.insert(0, ("c", f"context of {found.needed_context:,}", enlarge))
    text = (
        f"The attached text takes about {formatting.count(found.tokens, 'token')}, and the context of "
        f"{model.info.context:,} has room for {max(found.room, 0):,}. "
        "The passages are those that best match your message."
    )
    open_dialog(Question("Too long for the context", text, answers))


def ask_if_changed(open_dialog: OpenDialog, old: Attachments, go_on: Callable[[Attachments], None]) -> None:
    """`go_on` gets `old` itself, unless a file has changed and the user takes the new one."""
    new, changed = refreshed(old)
    if not changed:
        go_on(old)
        return
    text = f"Since this message was sent, there were changes to {one_line(', '.join(changed), 300)}."
    answers = [("n", "send the new", lambda: go_on(new)), ("o", "send the old", lambda: go_on(old))]
    open_dialog(Question("A file has changed", text, answers))
