"""Any object with `encode` and `decode`, on text or on bytes, as a chatui tokenizer."""

import inspect
import operator
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.text.special_tokens import PROBED_REASONING, PROBED_SPECIAL
from chatui.engines.text.tokenizer import Tokenizer

_END_ATTRIBUTES = ("eos_token_id", "eos_id", "eos", "eot_token", "eot_token_id", "eot_id", "im_end_id", "im_end")
_BREAK = "\U000f0002"  # Splits a marker that the user typed, so that it is encoded as ordinary text.


class Bytes:
    """The byte-level tokenizer: each token is one byte of UTF-8."""

    def encode(self, data: bytes) -> list[int]:
        return list(data)

    def decode(self, ids: Sequence[int]) -> bytes:
        return bytes(token for token in ids if token < 256)


class CustomTokenizer(Tokenizer):
    """Wraps a user's tokenizer object, whose conventions are found by probing it."""

    def __init__(self, wrapped: Any, name: str) -> None:
        self._wrapped, self._name, self._lock = wrapped, name, threading.Lock()
        if not all(callable(getattr(wrapped, method, None)) for method in ("encode", "decode")):
            raise ChatuiError(f"The tokenizer {name} needs the methods encode and decode. Name another class.")
        self._encode_flags = _switch_off(wrapped.encode, "add_special_tokens", "add_bos", "add_eos", "bos", "eos")
        self._decode_flags = _switch_off(wrapped.decode, "skip_special_tokens")
        self._takes_text = True
        try:
            self._encode("a")
        except ChatuiError:
            self._takes_text = False
            self._encode("a")
        probed = {marker: self.token_id(marker) for marker in (*PROBED_SPECIAL, *PROBED_REASONING)}
        self.controls = {marker: token for marker, token in probed.items() if token is not None}
        self.control_ids = frozenset(self.controls.values())
        declared_ends = (getattr(wrapped, attribute, None) for attribute in _END_ATTRIBUTES)
        self.end_ids = frozenset(token for token in declared_ends if type(token) is int)
        self.special_ids = frozenset(token for marker, token in self.controls.items() if marker in PROBED_SPECIAL)
        spellings = {key: getattr(wrapped, key, None) for key in ("bos_token", "eos_token")}
        self.named_tokens = {key: text for key, text in spellings.items() if isinstance(text, str)}

    def decode(self, ids: Sequence[int]) -> str:
        try:
            with self._lock:
                text = self._wrapped.decode(list(ids), **self._decode_flags)
        except UnicodeDecodeError as error:  # The ids end inside a character.
            text = error.object
        except Exception as error:
            raise self._failed("decode", error) from error
        return text if isinstance(text, str) else bytes(text).decode(errors="replace")

    def piece(self, token: int) -> str:
        try:
            return super().piece(token)
        except ChatuiError:  # A model's vocabulary is often padded beyond its tokenizer's.
            return ""

    def token_id(self, token: str) -> int | None:
        with suppress(ChatuiError):
            ids = self._encode(token)
            if len(ids) == 1 and self.decode(ids) in (token, ""):  # Some decoders drop special tokens.
                return ids[0]
        return None

    def mask(self, text: str, *, describes_format: bool = False, strict: bool = False) -> str:
        text = text.encode("utf-8", "replace").decode().replace(_BREAK, "")
        if not self.controls:
            return text
        return re.sub("|".join(map(re.escape, self.controls)), lambda match: match[0][0] + _BREAK + match[0][1:], text)

    def unmask(self, text: str) -> str:
        return text.replace(_BREAK, "")

    def encode_markup(self, text: str) -> list[int]:
        return [token for part in text.split(_BREAK) if part for token in self._encode(part)]

    def _encode(self, text: str, add_special: bool = False) -> list[int]:
        flags = {} if add_special else self._encode_flags
        try:
            with self._lock:
                ids = self._wrapped.encode(text if self._takes_text else text.encode(), **flags)
            ids = getattr(ids, "ids", ids)
            return [operator.index(token) for token in (ids.flatten().tolist() if hasattr(ids, "flatten") else ids)]
        except Exception as error:
            raise self._failed("encode", error) from error

    def _added_start(self) -> list[int]:
        """The BOS tokens that `encode` adds by default. If it adds EOS too, it marks documents, so none are used."""
        with suppress(ChatuiError):
            plain, full = self._encode("a"), self._encode("a", add_special=True)
            if plain and full[-len(plain) :] == plain:
                return full[: -len(plain)]
        return []

    def _failed(self, action: str, error: Exception) -> ChatuiError:
        return ChatuiError(
            f"The tokenizer {self._name} failed to {action} ({type(error).__name__}: {summary(error)}). "
            "Check that it belongs to this model and knows every character of the text and the template."
        )


def _switch_off(method: Any, *names: str) -> dict[str, bool]:
    """Keyword arguments that set to False those of `names` that the method takes."""
    with suppress(TypeError, ValueError):  # Methods written in C may have no signature.
        return {name: False for name in names if name in inspect.signature(method).parameters}
    return {}
