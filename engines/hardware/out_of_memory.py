"""Running out of memory, and giving it back."""

import gc
import sys
import traceback

# torch has a class for this on CUDA alone, and cuBLAS, Triton and MPS each raise in their own way.
_SPELLINGS = ("out of memory", "cublas_status_alloc_failed", "can't allocate memory")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(spelling in str(error).lower() for spelling in _SPELLINGS)


def let_go(error: BaseException | None) -> None:
    """An error holds the variables of every call that it passed through, and so the weights loaded so far."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def release(device: str) -> None:
    """torch keeps freed GPU memory for itself until it is told otherwise."""
    if device != "cpu" and (torch := sys.modules.get("torch")):
        gc.collect()
        if device.startswith("cuda"):
            torch.cuda.empty_cache()
        elif torch.backends.mps.is_available():
            torch.mps.empty_cache()
