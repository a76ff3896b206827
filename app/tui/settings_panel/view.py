"""The panel's rows, and moving through them by key and by mouse."""

from collections.abc import Callable

from textual import events

from chatui.app.session.session import Session
from chatui.app.store.records import SampledToken, Value
from chatui.app.tui.settings_panel.fields import FIELDS, LOADING, MORE, PROMPT, SAMPLING, Field
from chatui.app.tui.settings_panel.sampler_preview import kept_rows
from chatui.app.tui.toolkit.canvas import ActionClicked, Canvas
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, clipped, paragraph, spread, styled
from chatui.engines.core.model import Ability

_EDGE = 3
_LABEL = 13
_VALUE = 6
_ABOUT_ROWS = 2
_APPLY_TO_SERVERS = ("context", "engine", "parallel")
_MAY_BE_OVERRULED = ("context", "kv_cache", "parallel")
_SHORT_BELOW = 38
_FIRST_WHEN_SHORT = ("system", "thinking", "bf16", "quant", "context")
_RELOADS = "a change reloads"
_BUTTONS = {
    "more": "Presence and frequency penalties, and DRY.",
    "presets": "Save and recall a system prompt with its sampling.",
    "reset": "Go back to the sampling that the model came with.",
}


class SettingsPanel(Canvas, can_focus=True):
    def __init__(self, session: Session, token: Callable[[], SampledToken | None]) -> None:
        super().__init__()
        self._session = session
        self._token = token
        self.cursor = SAMPLING[0].key
        self._more = False
        self._top = 0
        self._keys: list[str] = []
        self._reveal = False
        self._dragged: Field | None = None

    def _stops(self) -> list[str]:
        return [key for key, _ in self._lines(max(self.size.width - _EDGE - 1, _LABEL + _VALUE + 2)) if key]

    def take_key(self, key: str) -> str | None:
        """Returns the command that the key asks for, "" if it needs none, or None if it means nothing here."""
        field, stops = FIELDS.get(self.cursor), self._stops()
        self._reveal = True
        if key in ("up", "down"):
            self.cursor = stops[(stops.index(self.cursor) + (1 if key == "down" else -1)) % len(stops)]
        elif field and field.kind == "slider" and key.removeprefix("shift+") in ("left", "right"):
            step = field.track[2] * (1 if key.endswith("right") else -1) * (5 if "shift" in key else 1)
            self._slide(field, self._value_of(field) + step)
        elif key in ("enter", "space", "left", "right"):
            return self._activate()
        elif field and key in ("backspace", "delete"):
            return f"reset {field.key}"
        elif field and field.kind in ("slider", "number") and (key.isdigit() or key == "full_stop"):
            return f"type-setting {field.key} {key.replace('full_stop', '.')}"
        else:
            return None
        return ""

    def _activate(self) -> str:
        if self.cursor == "more":
            self._more = not self._more
            return ""
        return f"set {self.cursor}" if self.cursor in FIELDS else self.cursor

    def _value_of(self, slider: Field) -> float:
        value = self._session.setting(slider.key)
        assert isinstance(value, int | float)
        return value

    def _slide(self, field: Field, value: float) -> None:
        if (value := field.on_track(value)) != self._value_of(field):
            self._session.change_settings({field.key: value})

    def draw(self, width: int, height: int) -> list[Row]:
        inner, room = width - _EDGE - 1, max(height - _ABOUT_ROWS - 1, 1)
        lines = self._lines(inner)
        if self._reveal:
            at = next(number for number, (key, _) in enumerate(lines) if key == self.cursor)
            self._top, self._reveal = min(max(self._top, at + 2 - room), at - 2), False
        self._top = max(min(self._top, len(lines) - room), 0)
        lines = lines[self._top :]
        more_below = (Span("⋯".center(inner), "muted"),) if len(lines) > room else BLANK
        lines = [*lines, *[("", BLANK)] * room][:room]
        lines += [("", row) for row in (more_below, *paragraph(self._about(), inner, "muted"), BLANK, BLANK)]
        self._keys = [key for key, _ in lines]
        cursor = self.cursor if self.screen.focused is self else None
        return [
            (Span("│", "faint"), *styled((Span("❯ ", "accent bold"), *row, Span(" ")), "on-tint"))
            if key == cursor
            else (Span("│  ", "faint"), *row)
            for key, row in lines
        ]

    def _about(self) -> str:
        model = self._session.slot.model
        waits_for_next_reply = model is not None and Ability.LIVE_SAMPLING not in model.abilities
        if waits_for_next_reply and (self.screen.focused is not self or self._session.reply):
            return "A server takes changes from the next reply on."
        if self.screen.focused is not self and self._session.sweep:
            return "Changes act on the reply in focus alone."
        if self.screen.focused is not self:
            return "Sampling changes act on the very next token."
        if self.cursor == "engine" and model:
            return model.engine_reason
        return _BUTTONS.get(self.cursor) or FIELDS[self.cursor].about

    def _lines(self, width: int) -> list[tuple[str, Row]]:
        def heading(text: str, note: str = "") -> list[tuple[str, Row]]:
            return [("", BLANK), ("", spread([Span(text, "bold")], [Span(note, "muted")], width))]

        def fields(group: tuple[Field, ...]) -> list[tuple[str, Row]]:
            return [(field.key, self._field_row(field, width)) for field in group]

        def button(key: str, text: str, style: str = "accent") -> tuple[str, Row]:
            return key, spread([Span(text, style)], BLANK, width)

        whose = f" of reply {sweep.index + 1}" if (sweep := self._session.sweep) else ""
        # A short panel begins with what is changed most.
        first = _FIRST_WHEN_SHORT if self.size.height < _SHORT_BELOW else ()
        first_prompt, first_loading = (
            tuple(FIELDS[key] for key in first if FIELDS[key] in group) for group in (PROMPT, LOADING)
        )
        leading = [
            *heading(f"Prompt{whose}"),
            *fields(first_prompt),
            *heading("Model", _RELOADS),
            *fields(first_loading),
        ]
        return [
            *heading(f"Sampling{whose}"),
            *fields(SAMPLING),
            button("more", "▾ more" if self._more else "▸ more", "muted"),
            *fields(MORE if self._more else ()),
            *(leading if first else ()),
            *heading("Kept candidates"),
            *(("", row) for row in kept_rows(self._token(), self._session.sampling(), width)),
            *heading("More on the prompt" if first else f"Prompt{whose}"),
            *fields(tuple(field for field in PROMPT if field.key not in first)),
            *heading("More on the model" if first else "Model", "" if first else _RELOADS),
            *fields(tuple(field for field in LOADING if field.key not in first)),
            ("", BLANK),
            button("presets", "Presets…"),
            button("reset", "Reset to the model's own"),
        ]

    def _field_row(self, field: Field, width: int) -> Row:
        value = self._session.setting(field.key)
        label = Span(field.label.ljust(_LABEL))
        style = "muted" if value == self._session.settings.default(field.key) else "accent"
        if field.kind != "slider" or not isinstance(value, int | float):
            return spread([label], clipped([Span(self._described(field, value), style)], width - _LABEL - 1), width)
        low, high, _ = field.track
        cells = width - _LABEL - _VALUE
        knob = round(min(max((value - low) / (high - low), 0), 1) * (cells - 1))
        track = Span("━" * knob + "●", "accent", "slide"), Span("─" * (cells - 1 - knob), "faint", "slide")
        return label, *track, Span(field.show(value).rjust(_VALUE)[:_VALUE], style)

    def _described(self, field: Field, value: Value) -> str:
        model = self._session.slot.model
        if model is None:
            return field.show(value)
        if field.key == "thinking" and Ability.THINKING_SWITCH not in model.abilities:
            return "no switch"
        if field.key == "reasoning_effort" and Ability.REASONING_EFFORT not in model.abilities:
            return "not taken"
        if field not in LOADING:
            return field.show(value)
        if Ability.LOCAL not in model.abilities and field.key not in _APPLY_TO_SERVERS:
            return "up to the server"
        chosen = getattr(model.info, field.key, None)
        is_unknown = chosen is None or (field.key == "context" and chosen == 0)
        if value in (None, "auto") and not is_unknown:
            return f"auto · {field.show(chosen)}"
        if field.key in _MAY_BE_OVERRULED and not is_unknown and chosen != value:
            return f"{field.show(value)} → {field.show(chosen)}"
        return field.show(value)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self.screen.set_focus(self)
        self.cursor = self._keys[event.y] or self.cursor
        if self.action_at(event.x, event.y) == "slide":
            self._dragged = FIELDS[self.cursor]
            self.capture_mouse()
            self.on_mouse_move(event)
        self.redraw()

    def on_mouse_move(self, event: events.MouseEvent) -> None:
        if field := self._dragged:
            low, high, _ = field.track
            cells = self.size.width - _EDGE - 1 - _LABEL - _VALUE
            self._slide(field, low + (high - low) * (event.x - _EDGE - _LABEL) / (cells - 1))
            self.redraw()

    def on_mouse_up(self, event: events.MouseUp) -> None:
        dragged, self._dragged = self._dragged, None
        self.release_mouse()
        on_cursor = 0 <= event.y < len(self._keys) and self._keys[event.y] == self.cursor
        self.post_message(ActionClicked(self._activate() if on_cursor and not dragged else "", self.screen))

    def clicked(self, action: str) -> None:
        """The press and the release have done all there is to do."""

    def on_mouse_scroll_up(self) -> None:
        self._top -= 2
        self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self._top += 2
        self.redraw()
