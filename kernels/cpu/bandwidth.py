"""How fast this machine's threads can read its memory, which is the limit of decoding."""

import time

from chatui.kernels.cpu.chunks import pack_chunks
from chatui.kernels.cpu.memory import huge_bytes
from chatui.kernels.cpu.program import Program
from chatui.kernels.cpu.runtime import Runtime
from chatui.kernels.ops import Chunk


class BandwidthProbe:
    def __init__(self, threads: int, size: int = 512 << 20) -> None:
        """`size` must be far above the CPU's caches."""
        self._memory = huge_bytes(size)
        self._memory[::4096] = 1  # Pages that were never written all share one page of zeros.
        self._runtime = Runtime(threads)
        program = Program()
        program.add("read_through", self._memory, size)
        self._code = program.records[0]
        self._chunks = pack_chunks(program, [Chunk(1)])

    def bytes_per_second(self, passes: int = 8) -> float:
        began = time.perf_counter()
        for _ in range(passes):
            self._runtime.run(self._code, self._chunks)
        return passes * len(self._memory) / (time.perf_counter() - began)
