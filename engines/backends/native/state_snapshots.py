"""Copies of the recurrent layers' state, which cannot be cut back like a KV cache and so must be gone back to."""

import numpy as np
from numpy.typing import NDArray

from chatui.kernels.layouts import Floats
from chatui.kernels.ops import Buffer, Ops

MAX_COPIES = 8
SAVED_COPIES = 2


class StateCopies:
    def __init__(self, ops: Ops, states: list[Buffer]) -> None:
        self._ops, self._states = ops, states
        self._sizes = [state.shape[0] * state.shape[1] for state in states]
        self._copies: dict[int, Floats] = {}

    def keep(self, length: int) -> None:
        """Copy the present state, which is that after `length` tokens."""
        if length == 0 or length in self._copies:
            return
        self._copies[length] = self._read()
        if len(self._copies) > MAX_COPIES:
            # Edits are mostly near the end, so gaps may be wider the further back they lie.
            marks = [0, *sorted(self._copies)]
            costs = {
                mark: (after - before) / (length - before)
                for before, mark, after in zip(marks, marks[1:], marks[2:], strict=False)
            }
            del self._copies[min(costs, key=costs.__getitem__)]

    def go_back(self, length: int) -> int:
        """Restore the latest copy within `length`, and return its length."""
        self._copies = {mark: copy for mark, copy in self._copies.items() if mark <= length}
        reached = max(self._copies, default=0)
        self._write(self._copies[reached] if reached else np.zeros(sum(self._sizes), np.float32))
        return reached

    def save(self, length: int) -> dict[str, NDArray[np.uint8]]:
        copies = {mark: self._copies[mark] for mark in sorted(self._copies)[-SAVED_COPIES:]} | {length: self._read()}
        return {f"state.{mark}": copy.view(np.uint8) for mark, copy in copies.items()}

    def load(self, saved: dict[str, NDArray[np.uint8]], length: int) -> None:
        copies = {int(key[6:]): copy.view(np.float32) for key, copy in saved.items() if key.startswith("state.")}
        if length not in copies or any(copy.size != sum(self._sizes) for copy in copies.values()):
            raise ValueError("the saved state belongs to other layers")
        self._copies = copies
        self.go_back(length)

    def _read(self) -> Floats:
        return np.concatenate([self._ops.read(state, state.shape[0]).flatten() for state in self._states])

    def _write(self, joined: Floats) -> None:
        for state, values in zip(self._states, np.split(joined, np.cumsum(self._sizes)[:-1]), strict=True):
            self._ops.write(state, values.reshape(state.shape))
