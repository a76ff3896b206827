"""What the log shows around the messages: a welcome, the system prompt, the start of the context, and notes."""

from collections.abc import Sequence

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.session.session import Session
from chatui.app.store.chat import tokens_in_context
from chatui.app.store.records import Call, ChatMessage
from chatui.app.tui.toolkit.keymap import Keymap
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, centred, clipped, joined, paragraph

_NEARLY_FULL = 0.7
_TIPS = (
    ("model", "choose a model"),
    ("settings", "tune it, even while it replies"),
    ("inspect", "look inside a reply's tokens"),
    ("chats", "search your chats"),
    ("help", "see every key"),
)


def before_messages(session: Session, keymap: Keymap, width: int, height: int) -> list[Row]:
    rows: list[Row] = [BLANK]
    if system := str(session.setting("system")):
        line = [Span("System  ", "muted bold", "system"), Span(one_line(system), "muted italic", "system")]
        rows += [clipped(line, width), BLANK]
    if session.chat.messages or session.conversation.outbox.queue:
        return rows
    tips = [
        (Span(keymap.label(name).rjust(8), "accent", name), Span(f"  {text:32}", "muted", name)) for name, text in _TIPS
    ]
    welcome = [(Span("chatui", "accent bold"),), (Span(_readiness(session), "muted"),), BLANK, *tips]
    gap = max((height - len(welcome)) // 2 - len(rows) - len(after_messages(session, width)) // 2, 0)
    return [*rows, *[BLANK] * gap, *(centred(row, width) for row in welcome), BLANK]


def _readiness(session: Session) -> str:
    if not session.slot.name:
        return "No model is loaded."
    label = formatting.model_label(session.slot.name)
    if session.slot.load:
        return f"You can write while {label} loads."
    return f"{label} is ready." if session.slot.model else f"{label} loads with your next message."


def context_start(left_out: int, width: int, *, is_summed_up: bool) -> list[Row]:
    fate = "summed up" if is_summed_up else "left out"
    text = f" The context begins here · {formatting.count(left_out, 'earlier message')} {fate} "
    side = Span("╌" * max((width - len(text)) // 2, 0), "faint")
    return [clipped((side, Span(text, "warn"), side), width), BLANK]


def after_messages(session: Session, width: int, branch: Sequence[ChatMessage] = ()) -> list[Row]:
    rows = _offers(session, branch, width)
    chat = session.chat
    if chat.children(chat.current):
        rows += [joined([Span("Deleted messages follow in another branch", "muted"), Span("undo", "accent", "undo")])]
        rows.append(BLANK)
    if (calls := session.conversation.replies.round) and calls.asking:
        rows += _question(calls.asking, session.toolbox.server_of(calls.asking.name) or "", width)
    for note in session.shown_notes:
        symbol, style = ("✗ ", "bad") if note.is_error else ("• ", "muted")
        lines = paragraph(note.text, width - 2, style)
        rows += [(Span("  " if number else symbol, style), *line) for number, line in enumerate(lines)]
        rows.append(BLANK)
    waits = "waits for the reply" if session.conversation.replies.is_busy else "waits for the model"
    if session.sweep:
        waits = "waits until a reply is kept"
    for outgoing, _ in session.conversation.outbox.queue:
        text = clipped([Span(f"❯ {one_line(outgoing.text)}", "muted")], width - len(waits) - 3)
        rows += [joined([*text, Span(waits, "muted italic")]), BLANK]
    return rows


def _offers(session: Session, branch: Sequence[ChatMessage], width: int) -> list[Row]:
    model, own = session.slot.model, session.conversation.offered_model
    if own and own != session.slot.name:
        return _offer(f"{formatting.model_label(own)} wrote this chat", "chat-model", "loads it", width)
    is_nearly_full = model and 0 < _NEARLY_FULL * model.info.context < tokens_in_context(branch)
    if is_nearly_full and not session.conversation.is_active:
        return _offer("The context is nearly full", "summarize", "makes room", width)
    return []


def _offer(text: str, command: str, effect: str, width: int) -> list[Row]:
    action = Span(f"/{command} {effect}", "accent", command)
    return [joined([*clipped([Span(text, "muted")], width - len(action.text) - 3), action]), BLANK]


def _question(call: Call, server: str, width: int) -> list[Row]:
    """The arguments are shown whole, since the user agrees to them."""
    heading = [
        Span("Run ", "warn"),
        Span(one_line(call.name), "warn bold"),
        Span(f" on the server {one_line(server)}?", "warn"),
    ]
    answers = (("y yes", "allow"), ("n no", "deny"), ("a always", "always"))
    choices = joined([*(Span(text, "accent", action) for text, action in answers), Span("then Enter", "muted")])
    arguments = [(Span("│ ", "warn"), *row) for row in paragraph(call.arguments_text, width - 2)]
    return [clipped(heading, width), *arguments, clipped(choices, width), BLANK]
