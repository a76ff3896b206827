"""The tokenizer interface, which keeps a template's control tokens apart from the same text typed by a user."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property

import tokenizers

from chatui.engines.text.special_tokens import CONTROL_PATTERN, REASONING_PATTERN, TOOL_PATTERN

# Private-use characters, which templates pass through untouched.
_OPEN, _CLOSE = "\U000f0000", "\U000f0001"
_STAND_IN = f"{_CLOSE}{os.urandom(8).hex()}{_CLOSE}"  # A control token that no text holds.
_PLACEHOLDER = re.compile(f"{_OPEN}(\\d+){_CLOSE}")


class Tokenizer(ABC):
    """What prompts and generation need from a tokenizer. Safe to use from any thread."""

    named_tokens: Mapping[str, str]
    """The text of `bos_token`, `eos_token` and the like, for chat templates."""
    controls: dict[str, int]
    """The id of each control token: those that mark up a prompt, such as the end of a turn."""
    control_ids: frozenset[int]
    special_ids: frozenset[int]
    """The control tokens that are left out of a reply's text."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """With special tokens spelled out. An unfinished character becomes U+FFFD."""

    @abstractmethod
    def token_id(self, token: str) -> int | None:
        """None unless the text is exactly one token."""

    @abstractmethod
    def mask(self, text: str, *, describes_format: bool = False, strict: bool = False) -> str:
        """Escapes what looks like a control token, so that `encode_markup` encodes it as ordinary text.

        A text that `describes_format`, as a system prompt may, can keep its reasoning tags as tokens. Tool
        markup that is not special stays a token too, unless `strict`, which is for text that the user did not write.
        """

    @abstractmethod
    def unmask(self, text: str) -> str:
        """Reverses `mask`."""

    @abstractmethod
    def encode_markup(self, text: str) -> list[int]:
        """The ids of a rendered prompt, in which control tokens count unless they are masked."""

    @abstractmethod
    def _added_start(self) -> list[int]:
        """Computes `start_ids`."""

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer itself puts before every text, such as a BOS token."""
        return self._added_start()

    def encode(self, text: str) -> list[int]:
        """The ids of plain text: whatever looks like a control token stays text."""
        return self.encode_markup(self.mask(text))

    def piece(self, token: int) -> str:
        """One token's text. It is decoded after another token, since some decoders drop a space at the start."""
        return self.decode([*self._anchor, token]).removeprefix(self.decode(self._anchor))

    @cached_property
    def _anchor(self) -> list[int]:
        return self.encode("a")


class FastTokenizer(Tokenizer):
    """A tokenizer of Hugging Face's `tokenizers` library, from tokenizer.json or a GGUF vocabulary."""

    def __init__(self, backend: tokenizers.Tokenizer, named_tokens: Mapping[str, str]) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self.named_tokens = named_tokens
        added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.controls = {
            token.content: index
            for index, token in added.items()
            if token.special or CONTROL_PATTERN.fullmatch(token.content)
        }
        self.control_ids = frozenset(self.controls.values())
        self._ordinary_added = frozenset(added) - self.control_ids
        ordinary = [text for text, index in self.controls.items() if index not in self.special_ids]
        self._tool_markup = set(filter(TOOL_PATTERN.fullmatch, ordinary))
        self._reasoning_markup = set(filter(REASONING_PATTERN.fullmatch, ordinary))
        self._maskable = [_OPEN, *sorted(self.controls, key=lambda text: (-len(text), text))]

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def token_id(self, token: str) -> int | None:
        index: int | None = self._backend.token_to_id(token)
        return index

    def _added_start(self) -> list[int]:
        encoding = self._backend.encode("a", add_special_tokens=True)
        added = encoding.special_tokens_mask
        return list(encoding.ids[: added.index(0)]) if 0 in added else []

    def mask(self, text: str, *, describes_format: bool = False, strict: bool = False) -> str:
        text = text.encode("utf-8", "replace").decode()  # The backend refuses lone surrogates.
        kept = set() if strict else self._tool_markup | (self._reasoning_markup if describes_format else set())
        present = {one: index for index, one in enumerate(self._maskable) if one in text and one not in kept}
        if not present:
            return text
        return re.sub("|".join(map(re.escape, present)), lambda match: f"{_OPEN}{present[match[0]]}{_CLOSE}", text)

    def unmask(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda match: self._maskable[int(match[1]) % len(self._maskable)], text)

    def encode_markup(self, text: str) -> list[int]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        if _OPEN not in text:
            return list(encoding.ids)
        ids: list[int] = []
        run: list[int] = []
        run_start = 0

        def end_run(end: int) -> None:
            stretch = text[run_start:end]
            ids.extend(self._encode_as_text(self.unmask(stretch), run_start > 0) if _OPEN in stretch else run)
            run.clear()

        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            is_added = token in self._ordinary_added and not text[start:end].isdecimal()  # Placeholders hold digits.
            if is_added or self.controls.get(text[start:end].strip()) == token:
                end_run(start)
                ids.append(token)
                run_start = end
            else:
                run.append(token)
        end_run(len(text))
        return ids

    def _encode_as_text(self, text: str, follows_control: bool) -> list[int]:
        # SentencePiece-style tokenizers treat the start of a prompt differently from text after a control token.
        ids = self._plain.encode(_STAND_IN + text).ids[1:] if follows_control else self._plain.encode(text).ids
        plain: list[int] = []
        for token in ids:
            # Some vocabularies hold their control tokens as ordinary pieces too.
            if token in self.control_ids and (spelling := self._backend.id_to_token(token)) in text:
                plain.extend(piece.id for character in spelling for piece in self._backend.model.tokenize(character))
            else:
                plain.append(token)
        return plain

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        plain = tokenizers.Tokenizer(self._backend.model)
        plain.normalizer = self._backend.normalizer
        plain.pre_tokenizer = self._backend.pre_tokenizer
        plain.add_special_tokens([_STAND_IN])
        return plain
