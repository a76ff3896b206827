"""Recognizing an out-of-memory error, and freeing memory after one."""

import traceback

from chatui.engines.hardware.registry import backend_of

# torch has an exception class for this only on CUDA. cuBLAS, Triton and MPS each raise in their own way.
_MESSAGES = ("out of memory", "cublas_status_alloc_failed", "can't allocate memory")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(message in str(error).lower() for message in _MESSAGES)


def clear_tracebacks(error: BaseException | None) -> None:
    """A traceback keeps its frames' variables alive, and with them the weights loaded so far."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def release(device_name: str) -> None:
    """Empty the allocator's cache, in which torch keeps freed GPU memory."""
    backend_of(device_name).release()
