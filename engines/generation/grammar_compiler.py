"""A model's vocabulary as llguidance takes it, and grammars compiled for that."""

from collections.abc import Callable
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from chatui.engines.core.errors import ChatuiError
from chatui.engines.text.lark import Lark
from chatui.engines.text.tokenizer import FastTokenizer, Tokenizer


@dataclass
class _Vocabulary:
    """What `TokenizerWrapper` reads. No text matches a special token."""

    tokens: list[bytes]
    special_token_ids: list[int]
    encode: Callable[[str], list[int]]
    eos_token_id: int = 0
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())


class GrammarCompiler:
    """Building one takes up to two seconds, so a model keeps it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int]) -> None:
        self.end_ids = frozenset(token for token in end_ids if token < vocab_size)
        words = _from_json(tokenizer) if isinstance(tokenizer, FastTokenizer) else _from_pieces(tokenizer, vocab_size)
        # A model may have more logits than tokens, or fewer. One more stands in for an end token that it lacks.
        tokens = words.tokens[:vocab_size]
        tokens += [b""] * (vocab_size + 1 - len(tokens))
        ends = sorted(self.end_ids) or [vocab_size]
        special = {*words.special_token_ids, *ends, *(index for index, text in enumerate(tokens) if not text)}
        known = sorted(token for token in special if token <= vocab_size)
        whole = _Vocabulary([text or b"<none>" for text in tokens], known, words.encode, ends[0])
        self.vocabulary = LLTokenizer(TokenizerWrapper(whole), eos_token=ends)
        self._special = {
            text: token for text, token in tokenizer.controls.items() if token in special and token < vocab_size
        }

    def matcher(self, write: Callable[[Lark], str]) -> LLMatcher:
        lark = Lark(self._special, self.end_ids)
        return LLMatcher(self.vocabulary, lark.source(write(lark)), log_level=0)


def _from_json(tokenizer: FastTokenizer) -> _Vocabulary:
    """llguidance's own reading would do, but it makes a control token of forced text that is spelled like one."""
    try:
        own = LLTokenizer(tokenizer.to_json(), eos_token=0, slices=[])
    except ValueError as error:
        raise ChatuiError(f"llguidance cannot read this model's tokenizer ({error}). Use another model.") from error

    def encode(text: str) -> list[int]:
        ids = own.tokenize_str(text)
        return own.greedy_tokenize(text) if any(map(own.is_special_token, ids)) else ids

    ids = range(own.vocab_size)
    return _Vocabulary([own.decode_bytes([token]) for token in ids], [*filter(own.is_special_token, ids)], encode)


def _from_pieces(tokenizer: Tokenizer, vocab_size: int) -> _Vocabulary:
    """A user's class gives no token's bytes, so one that is only part of a character is never allowed."""
    pieces = map(tokenizer.piece, range(vocab_size))
    tokens = [b"" if "\ufffd" in piece else piece.encode() for piece in pieces]
    return _Vocabulary(tokens, [*tokenizer.special_ids], tokenizer.encode)
