"""The thread pool in C, and the replaying of programs on it."""

import threading

import numpy as np

from chatui.kernels.cpu import _runtime


class Runtime:
    def __init__(self, threads: int, instruction_set: str | None = None, *, is_model: bool = False) -> None:
        """A model starts no threads. It runs every task itself, and adds to `modelled`, the `PoolModel` of `pool.h`."""
        self.modelled = np.zeros(4)
        available = _runtime.instruction_sets()
        self.instruction_set = instruction_set or available[0]
        self._set_index = available.index(self.instruction_set)
        self._handle: object = _runtime.start(threads, self.modelled.ctypes.data if is_model else 0)
        self._lock = threading.Lock()  # The pool has one leader at a time.
        self._seconds = np.zeros(len(_runtime.OPERATIONS))
        self._seconds_address = 0

    def run(self, program: bytes, chunks: bytes, page_tables: bytes = b"") -> None:
        with self._lock:
            _runtime.run(self._handle, self._set_index, program, chunks, page_tables, self._seconds_address)

    def start_profile(self) -> None:
        self._seconds[:] = 0
        self._seconds_address = self._seconds.ctypes.data

    def stop_profile(self) -> dict[str, float]:
        """Seconds spent in each operation since the profile began."""
        self._seconds_address = 0
        seconds = {name: float(self._seconds[opcode]) for name, (opcode, _) in _runtime.OPERATIONS.items()}
        return {name: spent for name, spent in seconds.items() if spent}

    def close(self) -> None:
        with self._lock:
            self._handle = None
