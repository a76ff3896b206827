"""A kernel with its arguments, ready to start."""

from collections.abc import Callable
from typing import Any

import triton

from chatui.kernels.ops import KernelFailure

Action = Callable[[], object]
Kernel = Any

jit: Callable[[Callable[..., Any]], Kernel] = triton.jit
# Triton would compile again for a count or first row of 1, and for multiples of 16, in the middle of a chat.
jit_for_any_count: Callable[[Callable[..., Any]], Kernel] = triton.jit(do_not_specialize=["count", "first", "ahead"])


class Launch:
    def __init__(self, kernel: Kernel, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        self.kernel, self.grid, self.arguments = kernel, grid, arguments
        self.constants = {**constants, "enable_fp_fusion": True}

    def __call__(self) -> None:
        try:
            self.kernel[self.grid](*self.arguments, **self.constants)
        except Exception as error:
            # Triton's own messages begin with source code, and end with the cause.
            cause = "".join(str(error).strip().splitlines()[-1:]) or type(error).__name__
            raise KernelFailure(f"{self.kernel.fn.__name__}: {cause}") from error


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def power_of_two(size: int, least: int = 1, most: int = 1 << 20) -> int:
    """The smallest that holds `size`, within the limits."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)
