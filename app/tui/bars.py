"""The one-row bars around the chat: the title, the activity, the status and the footer."""

import time
from collections.abc import Callable, Sequence

from textual.timer import Timer

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.session.background import State
from chatui.app.session.session import Session
from chatui.app.store.chat import latest_generation, tokens_in_context
from chatui.app.store.records import ChatMessage
from chatui.app.transfer import Transfer
from chatui.app.tui.terminal import clipboard
from chatui.app.tui.toolkit.canvas import Canvas
from chatui.app.tui.toolkit.keymap import Keymap
from chatui.app.tui.toolkit.line import Hint, hint_row
from chatui.app.tui.toolkit.rows import BLANK, DOT, Row, Span, clipped, gauge, joined, spread, width_of
from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.model import Ability
from chatui.engines.core.progress import Progress

_FLASH_S = 4.0
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_SWEEP_HINTS = {"next-reply": "next", "keep": "keep", "keep-settings": "with settings"}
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
    "sweep": _SWEEP_HINTS | {"zoom": "zoom", "retry": "retry", "settings": "settings", "inspect": "tokens"},
    "busy sweep": _SWEEP_HINTS | {"stop": "stop", "settings": "settings", "zoom": "zoom"},
    "sweep panel": {"next-reply": "next reply", "keep-settings": "keep with settings", "stop": "back"},
    "sweep log": {"stop": "back", "next-branch": "reply", "keep": "keep", "keep-settings": "with settings"}
    | {"copy": "copy", "inspect": "tokens"},
}
_PANEL_HINTS = (("↑↓", "move", ""), ("←→", "adjust", ""), ("enter", "set", ""), ("bksp", "reset", ""))
_PANEL_HINTS_SHOWN = {"panel": 4, "sweep panel": 2}
_OTHER_CHATS: dict[State, tuple[str, str]] = {
    "replying": ("●", "accent"),
    "finished": ("✓", "good"),
    "stopped": ("■", "warn"),
    "failed": ("✗", "bad"),
}
# The footer shows these commands' keys together with those of their opposites.
_PAIRS = {"next-token": "previous-token", "next-candidate": "previous-candidate", "next-branch": "previous-branch"}


def _padded(left: Sequence[Span], right: Sequence[Span], width: int) -> Row:
    return Span(" "), *spread(left, right, width - 2)


def title(session: Session, width: int) -> Row:
    name = Span(one_line(session.chat.title) or "New chat", "muted", "chats")
    unsaved = [Span("not saved", "bad bold", "export")] if session.store.backlog.subjects else []
    if session.chat.is_temporary:
        unsaved.append(Span("/save keeps it", "warn", "save"))
    right = joined([*_other_chats(session), *_serving(session), *unsaved])
    return _padded([Span("chatui", "bold", "palette"), Span(" › ", "faint"), name], right, width)


def _serving(session: Session) -> list[Span]:
    if not (sharing := session.sharing):
        return []
    if count := len(sharing.active):
        return [Span(f"● serving {formatting.count(count, 'request')}", "accent", "serve")]
    return [Span("serving", "muted", "serve")]


def _other_chats(session: Session) -> list[Span]:
    """Those that are replying, and those that have ended since the user left them."""
    return [
        Span(f"{symbol} {formatting.count(count, 'chat')} {state}", style, "chats")
        for state, (symbol, style) in _OTHER_CHATS.items()
        if (count := session.background.count(state))
    ]


class ActivityBar(Canvas):
    """The row above the composer. It shows a brief message, or else the attachments' cost, or else progress."""

    def __init__(self, session: Session, keymap: Keymap, reminder: Callable[[], Row]) -> None:
        super().__init__()
        self._session = session
        self._keymap = keymap
        self._reminder = reminder
        self.flashed = ""
        self._flash_timer: Timer | None = None
        self._costs = BLANK

    def flash(self, text: str) -> None:
        """Show `text` for a few seconds."""
        self.flashed = text
        if self._flash_timer:
            self._flash_timer.stop()
        self._flash_timer = self.set_timer(_FLASH_S, lambda: self.flash("")) if text else None
        self.redraw()

    def tell_news(self) -> None:
        """Say so if a reply has ended in another chat."""
        background = self._session.background
        if background.news:
            self.flash(f"{background.news} {self._keymap.label('chats')} lists the chats.")
            background.news = ""

    def copy(self, text: str, what: str) -> None:
        """Copy `text` to the clipboard, and say how that went."""
        if clipboard.copy_with_program(text):
            self.flash(f"Copied {what}.")
            return
        self.app.copy_to_clipboard(text)
        clipboard.copy_to_tmux(text)
        self.flash(f"Sent {what} to the terminal. If it does not paste, {self._keymap.label('mouse')} lets you select.")

    def show_costs(self, costs: Row) -> None:
        if costs != self._costs:
            self._costs = costs
            self.redraw()

    def draw(self, width: int, height: int) -> list[Row]:
        left: Row = (Span(one_line(self.flashed, 400), "accent"),) if self.flashed else self._costs
        return [_padded(left or _progress(self._session, width - 2), self._reminder(), width)]


def _progress(session: Session, width: int) -> Row:
    spinner = Span(_SPINNER[int(time.monotonic() * 10) % len(_SPINNER)] + " ", "accent")
    if load := session.slot.load:
        return _working(load.progress, spinner, width, load.transfer)
    if session.importing:
        return _working(session.importing.progress, spinner, width)
    reply, running = session.reply, session.conversation.replies.running
    if (calls := session.conversation.replies.round) and calls.running:
        return spinner, Span(f"Running {one_line(calls.running.name)}", "muted")
    if not session.toolbox.is_ready:
        return spinner, Span("Starting the MCP servers", "muted")
    if session.slot.model and any(one.job.is_waiting for one in running):
        parallel = session.slot.model.info.parallel
        waits = "Taking turns" if session.sweep else "Waiting for another reply to end"
        return spinner, Span(f"{waits}: this model runs {'one' if parallel == 1 else parallel} at a time", "muted")
    if len(speeds := [one.generation.tokens_per_s for one in running if one.generation.tokens_per_s]) > 1:
        return spinner, Span(f"{len(speeds)} replies at once · {formatting.speed(sum(speeds))} together", "muted")
    if not reply or reply.job.first_token_at:
        return BLANK
    if (progress := reply.progress) and progress.total and progress.done:
        figures = Span(f" {progress.done:,}/{progress.total:,} tokens", "muted")
        return spinner, Span(f"{progress.stage} ", "muted"), *gauge(progress.done / progress.total, 16), figures
    return spinner, Span(one_line(progress.stage) if progress else "Reading the prompt", "muted")


def _working(progress: Progress, spinner: Span, width: int, transfer: Transfer | None = None) -> Row:
    left = [spinner, Span(one_line(progress.stage), "muted")]
    if not progress.total:
        return spread(left, BLANK, width)
    figures = f"{progress.done / progress.total:.0%}"
    if transfer and progress.unit == "bytes":
        figures = transfer.figures(progress)
    return spread(left, (*gauge(progress.done / progress.total, width // 6), Span(f" {figures}", "muted")), width)


def status(session: Session, branch: Sequence[ChatMessage], width: int) -> Row:
    slot = session.slot
    name = Span(formatting.model_label(slot.name) if slot.name else "No model", "" if slot.model else "muted", "model")
    if not slot.model:
        return _padded(joined([name, Span("unloaded" if slot.name and not slot.load else "", "muted")]), BLANK, width)
    info = slot.model.info
    if Ability.LOCAL in slot.model.abilities:
        where = joined(Span(fact, "muted", "settings") for fact in _engine_facts(info))
    else:
        where = clipped([Span(f"↗ sent to {info.device}", "warn", "model")], width // 2 - 4)
    if (thinks := slot.will_think(session.conversation.replies.values)) is not None:
        where = (*where, DOT, Span("thinks" if thinks else "no thinking", "muted", "think"))
    usage = _usage(branch, slot.model.name, info.context, width)
    name_width = min(width_of([name]), max(width - 6 - width_of(where) - width_of(usage), 10))
    return _padded([*spread([name], BLANK, name_width), DOT, *where], usage, width)


def _engine_facts(info: EngineInfo) -> list[str]:
    unquantized = "bf16" if info.bf16 else "fp32"
    facts = [info.device, unquantized if info.quant == "none" else info.quant]
    if info.kv_cache == "int8":
        facts.append("int8 cache")
    if info.engine != "native":  # The default engine goes without saying.
        facts.append(info.engine)
    return facts


def _usage(branch: Sequence[ChatMessage], model: str, context: int, width: int) -> Row:
    """The speed of the last reply, if `model` wrote it, and how much of the context it used."""
    used, latest = tokens_in_context(branch), latest_generation(branch)
    spans = []
    if latest and latest.tokens_per_s and latest.model == model:
        spans.append(Span(f"{formatting.speed(latest.tokens_per_s)}  "))
    if context and width >= 80:
        spans += gauge(used / context, 8, "warn" if used / context > 0.85 else "accent")
    return *spans, Span(f" {used:,}/{context:,}" if context else f"{used:,} tokens", "muted", "prompt")


def footer(keymap: Keymap, state: str, width: int) -> Row:
    def label(name: str) -> str:
        return "".join(keymap.label(one, in_log=state.endswith("log")) for one in (_PAIRS.get(name), name) if one)

    hints: list[Hint] = list(_PANEL_HINTS[: _PANEL_HINTS_SHOWN.get(state, 0)])
    hints += [(label(name), text, name) for name, text in _HINTS[state].items()]
    right = hint_row([(keymap.label("palette"), "more", "palette")], width)
    return _padded(hint_row(hints, width - 4 - width_of(right)), right, width)
