"""The settings that the panel shows, and how each is read from and written as text."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from chatui.app import formatting
from chatui.app.store.records import Value
from chatui.engines.core.options import CHOICES, KNOBS, RANGES, TEMPLATES, check


@dataclass(frozen=True)
class Field:
    key: str
    label: str
    kind: Literal["slider", "number", "switch", "choice", "text", "lines"]
    about: str
    track: tuple[float, float, float] = (0, 1, 1)
    """A slider's ends and step. A typed value may lie beyond the ends."""
    options: tuple[str, ...] = ()
    unset: str = "auto"

    def show(self, value: Value) -> str:
        if value is None or value in ("", ()):
            return self.unset
        if self.kind == "slider" and isinstance(value, int | float) and not RANGES[self.key].whole:
            return f"{value:.2f}" if round(value, 2) == value else f"{value:g}"
        return "off" if self.key == "top_k" and not value else formatting.setting_value(value)

    def as_text(self, value: Value) -> str:
        if isinstance(value, tuple):
            return "\n".join(json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', '"') for text in value)
        return "" if value is None else str(value)

    def parse(self, text: str) -> Value:
        """Raises ChatuiError with what is allowed."""
        value: Value = text.strip()
        if self.kind == "lines":
            value = tuple(_unescaped(line) for line in text.split("\n") if line)
        elif self.kind != "text" and text.strip().lower() in ("", self.unset):
            value = "auto" if "auto" in self.options else None
        elif self.key in RANGES:
            with suppress(ValueError):
                value = int(text) if RANGES[self.key].whole else float(text)
        check(self.key, value)
        return value

    def on_track(self, value: float) -> float:
        low, high, step = self.track
        value = min(max(round(value / step) * step, low), high)
        return round(value) if RANGES[self.key].whole else round(float(value), 4)


def _unescaped(line: str) -> str:
    return "\\".join(part.replace("\\n", "\n").replace("\\t", "\t") for part in line.split("\\\\"))


def _sampling_field(key: str) -> Field:
    knob = KNOBS[key]
    if knob.track:
        return Field(key, knob.label, "slider", knob.about, knob.track)
    return Field(key, knob.label, "number", f"{knob.about} Empty means {knob.unset}.", unset=knob.unset)


SAMPLING = tuple(_sampling_field(key) for key, knob in KNOBS.items() if not knob.rare)
MORE = tuple(_sampling_field(key) for key, knob in KNOBS.items() if knob.rare)
PROMPT = (
    Field("system", "System", "text", "Instructions that the model reads before the chat.", unset="none"),
    Field("thinking", "Thinking", "switch", "Lets the model reason first, where its template allows."),
    Field(
        "template",
        "Template",
        "choice",
        "How messages become a prompt: a name or a Jinja file.",
        options=("model's own", *TEMPLATES),
        unset="model's own",
    ),
    Field("stop", "Stop at", "lines", "Texts that end a reply, one to a line; \\n is a new line.", unset="none"),
    Field("raw", "Raw", "switch", "Continues your text, with no template."),
)
LOADING = (
    Field("quant", "Quantization", "choice", "Fewer bits are faster and smaller.", options=CHOICES["quant"]),
    Field("bf16", "bf16", "switch", "16 bits for all that is not quantized, else 32."),
    Field("device", "Device", "choice", "Where the model runs.", options=("auto", "cpu", "cuda", "mps")),
    Field("context", "Context", "number", "How many tokens the model can hold; empty for auto."),
    Field("threads", "Threads", "number", "CPU threads; empty for one to a core."),
    Field("engine", "Engine", "choice", "What runs the model.", options=CHOICES["engine"]),
    Field("ignore_memory", "Ignore fit", "switch", "Loads a model that seems too large for the free memory."),
)
FIELDS = {field.key: field for field in (*SAMPLING, *MORE, *PROMPT, *LOADING)}
