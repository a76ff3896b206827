"""The panel's fields, built from the options' declarations, and how each is read from and written as text."""

import json
from contextlib import suppress
from typing import Literal

from chatui.app import formatting
from chatui.app.config import OPTIONS, read_schema
from chatui.app.store.records import Value
from chatui.engines.core.option_spec import OptionSpec, PanelRow, Section
from chatui.engines.core.validation import Number, Switch, TextList

Kind = Literal["slider", "number", "switch", "choice", "text", "lines"]
_SWITCH_WORDS = {"on": True, "true": True, "off": False, "false": False}


class Field:
    def __init__(self, spec: OptionSpec, row: PanelRow) -> None:
        self._spec, self._row = spec, row
        self._is_whole = isinstance(spec.allowed, Number) and spec.allowed.whole
        self.key, self.label = spec.name, row.label
        self.kind = _kind(spec, row)
        self.track = row.slider or (0, 1, 1)
        self.about = row.help or spec.help
        self.options = spec.allowed.words
        if spec.default is None and self.kind == "choice":
            self.options = (row.unset, *self.options)
        if spec.default is None and self.kind == "number" and not row.help:
            self.about += f" Empty means {row.unset}."

    def show(self, value: Value) -> str:
        if value is None or value in ("", ()):
            return self._row.unset
        if value == 0 and self._row.zero:
            return self._row.zero
        if self.kind == "slider" and isinstance(value, int | float) and not self._is_whole:
            return f"{value:.2f}" if round(value, 2) == value else f"{value:g}"
        return formatting.setting_value(value)

    def as_text(self, value: Value) -> str:
        if isinstance(value, tuple):
            return "\n".join(json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', '"') for text in value)
        return "" if value is None else str(value)

    def parse(self, text: str) -> Value:
        """Raises ChatuiError with what is allowed."""
        value: Value = text.strip()
        if self.kind == "lines":
            value = tuple(_unescaped(line) for line in text.split("\n") if line)
        elif self.kind == "switch" and text.strip().lower() in _SWITCH_WORDS:
            value = _SWITCH_WORDS[text.strip().lower()]
        elif self.kind != "text" and text.strip().lower() in ("", self._row.unset):
            value = "auto" if "auto" in self.options else None
        elif self.kind in ("slider", "number"):
            with suppress(ValueError):
                value = int(text) if self._is_whole else float(text)
        self._spec.validated(value)
        if self.key == "template" and value:
            from chatui.engines.text.template import named_template

            named_template(str(value))  # Refuses an unknown one now, and not at the next message.
        if self.key == "schema":
            read_schema(str(value))
        return value

    def on_track(self, value: float) -> float:
        """The nearest value that the slider can take."""
        low, high, step = self.track
        value = min(max(round(value / step) * step, low), high)
        return round(value) if self._is_whole else round(float(value), 4)


def _kind(spec: OptionSpec, row: PanelRow) -> Kind:
    match spec.allowed:
        case Number():
            return "slider" if row.slider else "number"
        case Switch():
            return "switch"
        case TextList():
            return "lines"
    return "choice" if spec.allowed.words else "text"


def _unescaped(line: str) -> str:
    return "\\".join(part.replace("\\n", "\n").replace("\\t", "\t") for part in line.split("\\\\"))


def _fields_of(section: Section) -> tuple[Field, ...]:
    rows = [(spec, spec.row) for spec in OPTIONS.values() if spec.row and spec.row.section == section]
    return tuple(Field(spec, row) for spec, row in sorted(rows, key=lambda pair: pair[1].order))


SAMPLING = _fields_of("sampling")
MORE = _fields_of("more")
PROMPT = _fields_of("prompt")
LOADING = _fields_of("model")
FIELDS = {field.key: field for field in (*SAMPLING, *MORE, *PROMPT, *LOADING)}
