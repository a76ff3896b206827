"""The kinds of value that an option may take. msgspec checks them, and the error messages are ours.

msgspec is imported at the first check, because `chatui --help` reads every option and checks none.
"""

import os
import reprlib
from collections.abc import Callable
from functools import cached_property
from types import UnionType
from typing import Annotated, Any, Literal

from chatui.engines.core.errors import ChatuiError


class Allowed:
    description: str
    """Completes the sentence "It must be ..."."""
    metavar = ""
    """What stands for the value in `--help`."""
    words: tuple[str, ...] = ()
    """The values that the shell's completion and the panel offer."""
    parse: Callable[[str], object] = str

    def validated(self, name: str, value: object) -> Any:
        """`value` as the declared type. Raises a `ChatuiError` that says what `name` allows."""
        import msgspec

        try:
            return msgspec.convert(value, self._schema)
        except (msgspec.ValidationError, UnicodeError):
            raise ChatuiError(f"{name} must be {self.description}, not {reprlib.repr(value)}.") from None

    def from_config(self, text: str) -> object:
        """What a string in the config file means."""
        return text.strip()

    def msgspec_type(self) -> Any:
        raise NotImplementedError

    @cached_property
    def _schema(self) -> Any:
        return self.msgspec_type()


class Number(Allowed):
    """Both ends are included."""

    def __init__(self, low: float, high: float, *, whole: bool = False) -> None:
        self.low, self.high, self.whole = low, high, whole
        self.description = f"{'a whole number' if whole else 'a number'} from {low} to {high}"
        self.metavar = "N" if whole else "X"
        self.parse = int if whole else float

    def msgspec_type(self) -> Any:
        return _constrained(int if self.whole else float, ge=self.low, le=self.high)


class Switch(Allowed):
    """If it is `negatable`, the flag has a `--no-` form too."""

    description = "true or false"

    def __init__(self, *, negatable: bool = False) -> None:
        self.negatable = negatable

    def msgspec_type(self) -> Any:
        return bool


class OneOf(Allowed):
    """One of `words`. Flags and the config file may spell it in any case."""

    def __init__(self, *words: str) -> None:
        self.words = words
        self.description = f"one of {', '.join(words)}"
        self.metavar = "|".join(words)
        self.parse = str.lower

    def from_config(self, text: str) -> object:
        return text.strip().lower()

    def msgspec_type(self) -> Any:
        return Literal[self.words]


class DeviceName(OneOf):
    def __init__(self) -> None:
        super().__init__("auto", "cpu", "cuda", "mps")
        self.description = "one of auto, cpu, cuda, cuda:N, mps"
        self.metavar = "auto|cpu|cuda[:N]|mps"

    def msgspec_type(self) -> Any:
        return _constrained(str, pattern=rf"\A({'|'.join(self.words)}|cuda:\d{{1,3}})\Z")


class Name(Allowed):
    """A name or a path, which need not be one of `words`."""

    description = "text"

    def __init__(self, metavar: str = "NAME", words: tuple[str, ...] = ()) -> None:
        self.metavar, self.words = metavar, words

    def msgspec_type(self) -> Any:
        return str


class PromptText(Allowed):
    """Text for the model, kept exactly as it was written."""

    description = "UTF-8 text"
    metavar = "TEXT"

    def from_config(self, text: str) -> object:
        return text

    def msgspec_type(self) -> Any:
        # Bytes of another encoding reach `sys.argv` as lone surrogates.
        return _constrained(str, pattern=r"\A[^\ud800-\udfff]*\Z")


class TextList(Allowed):
    """Its flag may be repeated."""

    description = "a list of texts that are not empty"

    def __init__(self, metavar: str = "TEXT") -> None:
        self.metavar = metavar

    def from_config(self, text: str) -> object:
        return [text]

    def msgspec_type(self) -> Any:
        return tuple[_constrained(str, min_length=1), ...]  # type: ignore[misc]


def _constrained(kind: type, **limits: Any) -> Any:
    import msgspec

    return Annotated[kind, msgspec.Meta(**limits)]


def expect(subject: str, value: object, kind: type | UnionType, description: str) -> None:
    """Check an argument of the Python API."""
    if not isinstance(value, kind):
        raise ChatuiError(f"{subject} must be {description}, not {reprlib.repr(value)}.")


def plain(value: Any) -> Any:
    """A path as `str`, and a NumPy or torch scalar as a Python number."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, float):
        return float(value)  # msgspec takes no subclass of it.
    return value.item() if getattr(value, "shape", None) == () else value
