"""Any object with `encode` and `decode`, on text or on bytes, as a chatui tokenizer."""

import inspect
import operator
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.text.tokenizer import Tokenizer

_MARKERS = (
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<start_of_turn>", "<end_of_turn>", "<s>", "</s>", "<think>", "</think>"),
)
_END_ATTRIBUTES = ("eos_token_id", "eos_id", "eos", "eot_token", "eot_token_id", "eot_id", "im_end_id", "im_end")
_BREAK = "\U000f0002"  # Splits a marker that the user typed, so that it is encoded as ordinary text.


class Bytes:
    def encode(self, data: bytes) -> list[int]:
        return list(data)

    def decode(self, ids: Sequence[int]) -> bytes:
        return bytes(token for token in ids if token < 256)


class OwnTokenizer(Tokenizer):
    def __init__(self, own: Any, name: str) -> None:
        self._own, self._name, self._lock = own, name, threading.Lock()
        if not all(callable(getattr(own, method, None)) for method in ("encode", "decode")):
            raise ChatuiError(f"The tokenizer {name} needs the methods encode and decode. Name another class.")
        self._plainly = _switch_off(own.encode, "add_special_tokens", "add_bos", "add_eos", "bos", "eos")
        self._keeping = _switch_off(own.decode, "skip_special_tokens")
        self._takes_text = True
        try:
            self._encode("a")
        except ChatuiError:
            self._takes_text = False
            self._encode("a")
        self.controls = {marker: ids[0] for marker in _MARKERS if (ids := self._marker_ids(marker))}
        self.control_ids = frozenset(self.controls.values())
        self.end_ids = frozenset(token for name in _END_ATTRIBUTES if type(token := getattr(own, name, None)) is int)
        self.special_ids = frozenset(token for marker, token in self.controls.items() if "think" not in marker)
        spellings = {key: getattr(own, key, None) for key in ("bos_token", "eos_token")}
        self.named_tokens = {key: text for key, text in spellings.items() if isinstance(text, str)}
        self.start_ids = self._added_start()

    def decode(self, ids: Sequence[int]) -> str:
        try:
            with self._lock:
                text = self._own.decode(list(ids), **self._keeping)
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
        return next(iter(self._marker_ids(token)), None)

    def mask(self, text: str, *, describes_format: bool = False) -> str:
        text = text.encode("utf-8", "replace").decode().replace(_BREAK, "")
        if not self.controls:
            return text
        return re.sub("|".join(map(re.escape, self.controls)), lambda match: match[0][0] + _BREAK + match[0][1:], text)

    def unmask(self, text: str) -> str:
        return text.replace(_BREAK, "")

    def encode_markup(self, text: str) -> list[int]:
        return [token for part in text.split(_BREAK) if part for token in self._encode(part)]

    def _encode(self, text: str, plainly: bool = True) -> list[int]:
        try:
            with self._lock:
                ids = self._own.encode(text if self._takes_text else text.encode(), **self._plainly if plainly else {})
            ids = getattr(ids, "ids", ids)
            return [operator.index(token) for token in (ids.flatten().tolist() if hasattr(ids, "flatten") else ids)]
        except Exception as error:
            raise self._failed("encode", error) from error

    def _marker_ids(self, marker: str) -> list[int]:
        """The one token that the marker is, if it is one."""
        with suppress(ChatuiError):
            if len(ids := self._encode(marker)) == 1 and self.decode(ids) in (marker, ""):
                return ids
        return []

    def _added_start(self) -> list[int]:
        """What `encode` puts before a text by default. One that also closes the text marks documents, not prompts."""
        with suppress(ChatuiError):
            plain, full = self._encode("a"), self._encode("a", plainly=False)
            if plain and full[-len(plain) :] == plain:
                return full[: -len(plain)]
        return []

    def _failed(self, action: str, error: Exception) -> ChatuiError:
        return ChatuiError(
            f"The tokenizer {self._name} failed to {action} ({type(error).__name__}: {summary(error)}). "
            "Check that it belongs to this model and knows every character of the text and the template."
        )


def _switch_off(method: Any, *names: str) -> dict[str, bool]:
    with suppress(TypeError, ValueError):  # Methods written in C may have no signature.
        return {name: False for name in names if name in inspect.signature(method).parameters}
    return {}
