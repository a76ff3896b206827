"""What a caller chooses: how a model is loaded, and how its tokens are drawn."""

import re
import reprlib
from dataclasses import dataclass, fields

from chatui.engines.errors import ChatuiError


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


RANGES = {
    "temperature": Range(0, 5),
    "top_p": Range(0, 1),
    "top_k": Range(0, 1_000_000, whole=True),
    "min_p": Range(0, 1),
    "repetition_penalty": Range(0.1, 5),
    "presence_penalty": Range(-2, 2),
    "frequency_penalty": Range(-2, 2),
    "dry_multiplier": Range(0, 5),
    "dry_base": Range(1, 4),
    "dry_allowed_length": Range(1, 20, whole=True),
    "seed": Range(0, 2**63 - 1, whole=True),
    "max_tokens": Range(1, 10_000_000, whole=True),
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
    *("thinking", "seed", "max_tokens", "idle_minutes"),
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
        for field in fields(self):
            check(field.name, getattr(self, field.name))


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Choices that the generation loop reads again for every token."""

    temperature: float = 0.7
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    seed: int | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            check(field.name, getattr(self, field.name))
