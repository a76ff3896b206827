"""llama.cpp's own tokenizer, for a GGUF vocabulary of a kind that chatui does not build."""

import ctypes
import weakref
from collections.abc import Sequence
from pathlib import Path

from chatui.engines.backends.llama_cpp.library import library, load_model
from chatui.engines.formats.gguf import chat_settings
from chatui.engines.formats.gguf.vocabulary import is_known_tokenizer
from chatui.engines.sources.model_files import GgufFiles
from chatui.engines.text.custom_tokenizer import CustomTokenizer
from chatui.engines.text.special_tokens import CONTROL_PATTERN
from chatui.engines.text.tokenizer import Tokenizer

_SPARE_TOKENS = 4  # For those that it adds at either end.


class LlamaCppFiles(GgufFiles):
    def _own_tokenizer(self) -> Tokenizer:
        if is_known_tokenizer(self.header):
            return super()._own_tokenizer()
        tokenizer = CustomTokenizer(_Vocabulary(self.path), "of llama.cpp")
        tokens = list(zip(chat_settings.token_list(self.header), chat_settings.token_types(self.header), strict=True))
        special = {text: index for index, (text, kind) in enumerate(tokens) if kind == chat_settings.CONTROL and text}
        added = {text: index for index, (text, kind) in enumerate(tokens) if kind == chat_settings.USER_DEFINED}
        tokenizer.controls = special | {text: index for text, index in added.items() if CONTROL_PATTERN.fullmatch(text)}
        tokenizer.control_ids, tokenizer.special_ids = (
            frozenset(tokenizer.controls.values()),
            frozenset(special.values()),
        )
        tokenizer.named_tokens = chat_settings.named_tokens(self.header)
        return tokenizer


class _Vocabulary:
    def __init__(self, file: Path) -> None:
        self._api, model = library(), load_model(file, vocab_only=True)
        weakref.finalize(self, self._api.llama_model_free, model)
        self._vocabulary = self._api.llama_model_get_vocab(model)
        self._size = self._api.llama_vocab_n_tokens(self._vocabulary)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        data = text.encode()
        ids = (ctypes.c_int32 * (3 * len(data) + _SPARE_TOKENS))()  # A space may become three bytes.
        return ids[
            : self._api.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), add_special_tokens, True)
        ]

    def decode(self, ids: Sequence[int]) -> bytes:
        return b"".join(self._piece(token) for token in ids if 0 <= token < self._size)

    def _piece(self, token: int, room: int = 64) -> bytes:
        text = ctypes.create_string_buffer(room)
        length = self._api.llama_token_to_piece(self._vocabulary, token, text, room, 0, True)
        return text.raw[:length] if length >= 0 else self._piece(token, -length)
