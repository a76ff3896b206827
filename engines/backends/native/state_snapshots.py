"""Snapshots of the recurrent layers' state. Unlike a KV cache it cannot be truncated, so a rewind restores one."""

import numpy as np
from numpy.typing import NDArray

from chatui.engines.planning.plan import MAX_STATE_SNAPSHOTS
from chatui.kernels.layouts import Floats
from chatui.kernels.ops import Buffer, Ops

SAVED_SNAPSHOTS = 2


class StateSnapshots:
    def __init__(self, ops: Ops, states: list[Buffer]) -> None:
        self._ops, self._states = ops, states
        self._sizes = [state.shape[0] * state.shape[1] for state in states]
        self._snapshots: dict[int, Floats] = {}

    def take(self, length: int) -> None:
        """Snapshot the current state, which follows `length` tokens."""
        if length == 0 or length in self._snapshots:
            return
        self._snapshots[length] = self._read()
        if len(self._snapshots) > MAX_STATE_SNAPSHOTS:
            # Edits are mostly near the end, so gaps may be wider the further back they lie.
            positions = [0, *sorted(self._snapshots)]
            costs = {
                position: (after - before) / (length - before)
                for before, position, after in zip(positions, positions[1:], positions[2:], strict=False)
            }
            del self._snapshots[min(costs, key=costs.__getitem__)]

    def restore(self, length: int) -> int:
        """Restore the latest snapshot within `length`, and return its length."""
        self._snapshots = {position: snapshot for position, snapshot in self._snapshots.items() if position <= length}
        reached = max(self._snapshots, default=0)
        self._write(self._snapshots[reached] if reached else np.zeros(sum(self._sizes), np.float32))
        return reached

    def save(self, length: int) -> dict[str, NDArray[np.uint8]]:
        snapshots = {position: self._snapshots[position] for position in sorted(self._snapshots)[-SAVED_SNAPSHOTS:]}
        snapshots[length] = self._read()
        return {f"state.{position}": snapshot.view(np.uint8) for position, snapshot in snapshots.items()}

    def load(self, saved: dict[str, NDArray[np.uint8]], length: int) -> None:
        snapshots = {
            int(key.removeprefix("state.")): data.view(np.float32)
            for key, data in saved.items()
            if key.startswith("state.")
        }
        has_other_size = any(snapshot.size != sum(self._sizes) for snapshot in snapshots.values())
        if length not in snapshots or has_other_size:
            raise ValueError("the saved state belongs to other layers")
        self._snapshots = snapshots
        self.restore(length)

    def _read(self) -> Floats:
        return np.concatenate([self._ops.read(state, state.shape[0]).flatten() for state in self._states])

    def _write(self, joined: Floats) -> None:
        for state, values in zip(self._states, np.split(joined, np.cumsum(self._sizes)[:-1]), strict=True):
            self._ops.write(state, values.reshape(state.shape))
