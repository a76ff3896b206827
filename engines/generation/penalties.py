"""Repetition, presence, frequency and DRY penalties on the reply's tokens. Control tokens do not count."""

from collections.abc import Iterable

import numpy as np

from chatui.engines.core.options import Sampling
from chatui.engines.generation.top_k import Floats
from chatui.engines.text.tokenizer import Tokenizer

_SEQUENCE_BREAKERS = frozenset('\n:"*')
_MAX_MATCH_LENGTH = 40
_MAX_MATCHES = 64


class Penalties:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ids: Iterable[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._slots: dict[int, int] = {}
        self._ids = np.empty(vocab_size, np.intp)
        self._counts = np.zeros(vocab_size, np.float32)
        self._history = ""  # One character per token, so that `str` does the searching.
        self._breakers: dict[str, bool] = {}
        for token in ids:
            self.add(token)

    def add(self, token: int) -> None:
        self._history += chr(token)
        if token not in self._tokenizer.control_ids:
            slot = self._slots.setdefault(token, len(self._slots))
            self._ids[slot] = token
            self._counts[slot] += 1

    def apply(self, logits: Floats, sampling: Sampling) -> Floats:
        """The logits themselves if no penalty is on, else a changed copy."""
        repetition = sampling.repetition_penalty
        if repetition == 1 and not (sampling.presence_penalty or sampling.frequency_penalty or sampling.dry_multiplier):
            return logits
        logits = logits.copy()
        ids, counts = self._ids[: len(self._slots)], self._counts[: len(self._slots)]
        seen = logits[ids]
        seen = np.where(seen > 0, seen / repetition, seen * repetition)
        logits[ids] = seen - (sampling.presence_penalty + sampling.frequency_penalty * counts)
        if sampling.dry_multiplier:
            for token, length in self._repeats(sampling.dry_allowed_length).items():
                logits[token] -= sampling.dry_multiplier * sampling.dry_base ** (length - sampling.dry_allowed_length)
        return logits

    def _repeats(self, shortest: int) -> dict[int, int]:
        """DRY: each token that would extend a repeated phrase, with the length of that phrase."""
        history, longest = self._history, 0
        while longest < min(len(history), _MAX_MATCH_LENGTH) and not self._is_breaker(history[-1 - longest]):
            longest += 1
        if longest < shortest:
            return {}
        repeats: dict[int, int] = {}
        end = len(history)
        for _ in range(_MAX_MATCHES):
            start = history.rfind(history[-shortest:], 0, end - 1)
            if start < 0:
                break
            end, length = start + shortest, shortest
            while length < min(longest, end) and history[end - 1 - length] == history[-1 - length]:
                length += 1
            if not self._is_breaker(history[end]):
                repeats[ord(history[end])] = max(length, repeats.get(ord(history[end]), 0))
        return repeats

    def _is_breaker(self, symbol: str) -> bool:
        if symbol not in self._breakers:
            is_control = ord(symbol) in self._tokenizer.control_ids
            self._breakers[symbol] = is_control or not _SEQUENCE_BREAKERS.isdisjoint(self._tokenizer.piece(ord(symbol)))
        return self._breakers[symbol]
