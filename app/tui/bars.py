"""The one-row bars around the chat: the title, the activity, the status and the keys."""

import time
from collections.abc import Sequence

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.session.model_slot import Load
from chatui.app.session.session import Session
from chatui.app.store.records import ChatMessage
from chatui.app.tui.toolkit.keymap import Keymap
from chatui.app.tui.toolkit.line import hint_row
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, clipped, gauge, joined, spread, width_of

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
# For each state of the screen, the commands in the footer and their words there, the most needed first.
_HINTS = {
    "idle": {name: name for name in ("model", "settings", "chats", "new")}
    | {"inspect": "tokens", "select": "select", "retry": "retry", "export": "export", "help": "help"},
    "busy": {"stop": "stop", "settings": "settings", "inspect": "tokens", "select": "select"},
    "thinking": {"stop": "stop", "answer": "answer now", "settings": "settings", "select": "select"},
    "log": {name: name for name in ("edit", "retry", "copy", "delete")}
    | {"inspect": "tokens", "next-branch": "branch", "stop": "back", "compare": "compare", "continue": "continue"},
    "inspector": {"next-token": "token", "next-candidate": "alternative", "branch-here": "go on from it"}
    | {"next-unsure": "unsure", "stop": "close"},
    "panel": {"stop": "back", "settings": "hide"},
}
_PANEL_HINTS = (("↑↓", "move", ""), ("←→", "adjust", ""), ("enter", "set", ""), ("bksp", "reset", ""))
_PAIRS = {"next-token": "previous-token", "next-candidate": "previous-candidate", "next-branch": "previous-branch"}


def _padded(left: Sequence[Span], right: Sequence[Span], width: int) -> Row:
    return Span(" "), *spread(left, right, width - 2)


def title(session: Session, width: int) -> Row:
    name = Span(one_line(session.chat.title) or "New chat", "muted", "chats")
    unsaved = [Span("not saved", "bad bold", "export")] if session.store.backlog.subjects else []
    return _padded([Span("chatui", "bold", "palette"), Span(" › ", "faint"), name], unsaved, width)


def activity(session: Session, width: int) -> Row:
    spinner = Span(_SPINNER[int(time.monotonic() * 10) % len(_SPINNER)] + " ", "accent")
    if load := session.slot.load:
        return _loading(load, spinner, width)
    if not (reply := session.reply) or reply.job.first_token_at:
        return BLANK
    if (progress := reply.progress) and progress.total and progress.done:
        figures = Span(f" {progress.done:,}/{progress.total:,} tokens", "muted")
        return spinner, Span(f"{progress.stage} ", "muted"), *gauge(progress.done / progress.total, 16), figures
    return spinner, Span(one_line(progress.stage) if progress else "Reading the prompt", "muted")


def _loading(load: Load, spinner: Span, width: int) -> Row:
    progress = load.progress
    left = [spinner, Span(one_line(progress.stage), "muted")]
    if not progress.total:
        return spread(left, BLANK, width)
    figures = f"{progress.done / progress.total:.0%}"
    if progress.unit == "bytes":
        figures = load.transfer.figures(progress)
    return spread(left, (*gauge(progress.done / progress.total, width // 6), Span(f" {figures}", "muted")), width)


def status(session: Session, branch: Sequence[ChatMessage], width: int) -> Row:
    slot = session.slot
    name = Span(formatting.model_label(slot.name) if slot.name else "No model", "" if slot.model else "muted", "model")
    if not slot.model:
        return _padded(joined([name, Span("unloaded" if slot.name and not slot.load else "", "muted")]), BLANK, width)
    info = slot.model.info
    precision = info.quant if info.quant != "none" else "bf16" if info.bf16 else "fp32"
    facts = [info.device, precision, *([info.engine] if info.engine != "native" else [])]
    made = [message.generation for message in branch[-3:] if message.generation and message.generation.prompt_tokens]
    used = made[-1].prompt_tokens + made[-1].tokens if made else 0
    share = used / info.context if info.context else 0
    right: Row = (
        Span(f"{formatting.speed(made[-1].tokens_per_s)}  " if made and made[-1].tokens_per_s else ""),
        *gauge(share, 8 if width >= 80 and info.context else 0, "warn" if share > 0.85 else "accent"),
        Span(f" {used:,}/{info.context:,}" if info.context else f"{used:,} tokens", "muted", "prompt"),
    )
    rest = joined([Span(""), *(Span(fact, "muted", "settings") for fact in facts)])
    if info.engine == "remote":
        rest = clipped([Span(f"↗ sent to {info.device}", "warn", "model")], width // 2 - 4)
    label = spread([name], BLANK, min(width_of([name]), max(width - 6 - width_of(rest) - width_of(right), 10)))
    return _padded([*label, Span(" · ", "faint"), *rest], right, width)


def keys(keymap: Keymap, state: str, width: int) -> Row:
    def label(name: str) -> str:
        return "".join(keymap.label(one, state == "log") for one in (_PAIRS.get(name), name) if one)

    hints = [*_PANEL_HINTS * (state == "panel"), *((label(name), text, name) for name, text in _HINTS[state].items())]
    right = hint_row([(keymap.label("palette"), "more", "palette")], width)
    return _padded(hint_row(hints, width - 4 - width_of(right)), right, width)
