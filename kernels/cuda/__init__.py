"""The Triton kernels. A step is recorded as a list of launches, and short steps are replayed as CUDA graphs."""

# Up to this many tokens, a step runs on our kernels alone and so can be a graph: a token and its drafts.
SHORT_STEP = 16
# Up to this many, products take small tiles.
MEDIUM_STEP = 128
# From this many on, unpacking a slab of rows once for cuBLAS is a small part of the work: it moves 4.5 bytes or so for
# a weight that then takes 1,024 operations or more.
LONG_STEP = 512
# A step of each of these lengths compiles all the kernels that any step needs.
STEP_CLASSES = (1, 2, SHORT_STEP + 1, MEDIUM_STEP + 1, LONG_STEP)


class KernelFailure(Exception):
    """A kernel did not compile or start."""
