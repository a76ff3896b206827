"""What a caller chooses: how a model is loaded, and how its tokens are drawn."""

import os
import re
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from chatui.engines.core.errors import ChatuiError

DEFAULT_CONTEXT = 8192
SMALLEST_CONTEXT = 1024
"""A context is shortened no further than this to fit the memory."""


@dataclass(frozen=True)
class Range:
    """The allowed values of a numeric setting, both ends included."""

    low: float
    high: float
    whole: bool = False

    def __contains__(self, value: object) -> bool:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return False
        return self.low <= value <= self.high and (isinstance(value, int) or not self.whole)

    def __str__(self) -> str:
        return f"{'a whole number' if self.whole else 'a number'} from {self.low} to {self.high}"


@dataclass(frozen=True)
class Knob:
    """A sampling setting. Its flag, its config key, its checks and its control in the app all follow from this."""

    label: str
    about: str
    allowed: Range
    track: tuple[float, float, float] | None = None
    """A slider's ends and step, which may be narrower than what is allowed."""
    unset: str = ""
    """What `None` means, where it is allowed."""
    rare: bool = False


def _knob(default: float | None, label: str, about: str, allowed: Range, **details: Any) -> Any:
    return field(default=default, metadata={"knob": Knob(label, about, allowed, **details)})


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Choices that the generation loop reads again for every token."""

    temperature: float = _knob(
        0.7, "Temperature", "Higher is more varied; 0 takes the likeliest token.", Range(0, 5), track=(0, 2, 0.05)
    )
    top_p: float = _knob(
        1.0, "Top-p", "Keeps the likeliest tokens up to this total chance.", Range(0, 1), track=(0, 1, 0.01)
    )
    top_k: int = _knob(
        0,
        "Top-k",
        "Keeps this many of the likeliest tokens; 0 is off.",
        Range(0, 1_000_000, whole=True),
        track=(0, 100, 1),
    )
    min_p: float = _knob(
        0.0, "Min-p", "Drops tokens below this share of the best one's chance.", Range(0, 1), track=(0, 0.5, 0.01)
    )
    repetition_penalty: float = _knob(
        1.0, "Repetition", "Above 1, used tokens become less likely.", Range(0.1, 5), track=(1, 2, 0.01)
    )
    max_tokens: int | None = _knob(
        None, "Token limit", "The most tokens in one reply.", Range(1, 10_000_000, whole=True), unset="none"
    )
    seed: int | None = _knob(
        None, "Seed", "The same seed gives the same reply.", Range(0, 2**63 - 1, whole=True), unset="random"
    )
    presence_penalty: float = _knob(
        0.0, "Presence", "Lowers each token that the reply has used.", Range(-2, 2), track=(0, 2, 0.05), rare=True
    )
    frequency_penalty: float = _knob(
        0.0, "Frequency", "Lowers each token by how often it was used.", Range(-2, 2), track=(0, 2, 0.05), rare=True
    )
    dry_multiplier: float = _knob(
        0.0, "DRY", "Lowers tokens that would repeat a phrase; 0 is off.", Range(0, 5), track=(0, 2, 0.05), rare=True
    )
    dry_base: float = _knob(
        1.75, "DRY base", "How fast DRY grows with the phrase's length.", Range(1, 4), track=(1, 4, 0.05), rare=True
    )
    dry_allowed_length: int = _knob(
        2, "DRY length", "Shorter repeats than this are free.", Range(1, 20, whole=True), track=(1, 20, 1), rare=True
    )

    def __post_init__(self) -> None:
        check_fields(self)


KNOBS: dict[str, Knob] = {setting.name: setting.metadata["knob"] for setting in fields(Sampling)}
RANGES = {
    **{name: knob.allowed for name, knob in KNOBS.items()},
    "top_logprobs": Range(0, 1000, whole=True),
    "threads": Range(1, 1024, whole=True),
    "context": Range(16, 10_000_000, whole=True),
    "gpu_layers": Range(0, 10_000, whole=True),
    "idle_minutes": Range(0, 100_000),
}
CHOICES = {
    "quant": ("auto", "none", "int8", "int4"),
    "engine": ("auto", "native", "transformers", "checkpoint", "remote"),
}
TEMPLATES = ("chatml", "llama3", "mistral", "gemma", "gemma4", "phi3", "granite", "olmo", "bitnet", "plain")
SWITCHES = ("thinking", "bf16", "trust_remote_code", "raw", "ignore_eos", "speculate", "compile", "ignore_memory")
_OPTIONAL = (
    *(name for name, knob in KNOBS.items() if knob.unset),
    *("thinking", "idle_minutes"),
    *("threads", "context", "gpu_layers", "bf16", "template", "cache_dir", "code", "tokenizer", "config", "base"),
)
_DEVICE = re.compile(r"auto|cpu|mps|cuda(:\d{1,3})?")


def check(name: str, value: object) -> None:
    """Raise a `ChatuiError` that says what the setting allows, unless it allows `value`."""
    if value is None and name in _OPTIONAL:
        return
    if name in RANGES:
        valid, allowed = value in RANGES[name], str(RANGES[name])
    elif name in CHOICES:
        valid, allowed = value in CHOICES[name], "one of " + ", ".join(CHOICES[name])
    elif name in SWITCHES:
        valid, allowed = isinstance(value, bool), "true or false"
    elif name == "device":
        valid = isinstance(value, str) and _DEVICE.fullmatch(value) is not None
        allowed = "one of auto, cpu, cuda, cuda:N, mps"
    elif name == "stop":
        valid = isinstance(value, list | tuple) and all(isinstance(text, str) and text for text in value)
        allowed = "a list of texts that are not empty"
    elif name in ("system", "prompt"):  # Bytes of another encoding reach `sys.argv` as lone surrogates.
        valid, allowed = isinstance(value, str) and not re.search(r"[\ud800-\udfff]", value), "UTF-8 text"
    else:
        valid, allowed = isinstance(value, str), "text"
    if not valid:
        raise ChatuiError(f"{name} must be {allowed}, not {reprlib.repr(value)}.")


def expect(subject: str, value: object, kind: type, in_words: str) -> None:
    if not isinstance(value, kind):
        raise ChatuiError(f"{subject} must be {in_words}, not {reprlib.repr(value)}.")


def plain(value: Any) -> Any:
    """A path as text, and a number of NumPy's or torch's as Python's own."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "shape", None) == () else value


def check_fields(settings: Any, names: Iterable[str] = ()) -> None:
    """Of a frozen dataclass, by default all. Each is made `plain` first."""
    for name in names or [setting.name for setting in fields(settings)]:
        object.__setattr__(settings, name, plain(getattr(settings, name)))
        check(name, getattr(settings, name))


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Choices that take a reload to change. `None` and "auto" leave the choice to chatui."""

    device: str = "auto"
    quant: str = "auto"
    bf16: bool | None = None
    threads: int | None = None
    context: int | None = None
    engine: str = "auto"
    template: str | None = None
    trust_remote_code: bool = False
    cache_dir: str | None = None
    gpu_layers: int | None = None
    ignore_memory: bool = False
    compile: bool = False
    code: str | None = None
    tokenizer: str | None = None
    config: str | None = None
    base: str | None = None

    def __post_init__(self) -> None:
        check_fields(self)
