"""The Triton kernels. A step is recorded as a list of launches, and short steps are replayed as CUDA graphs."""

from chatui.kernels.layouts import round_up
from chatui.kernels.ops import MAX_DECODE_TOKENS

# Up to this many tokens, a step runs on our kernels alone and so can be a graph. Tensor cores take tiles of 16.
SHORT_STEP = round_up(MAX_DECODE_TOKENS, 16)
# Up to this many, products take small tiles.
MEDIUM_STEP = 128
# From this many on, unpacking a slab of rows once for cuBLAS is a small part of the work: it moves 4.5 bytes or so for
# a weight that then takes 1,024 operations or more.
LONG_STEP = 512
# A step of each of these lengths compiles all the kernels that any step needs.
STEP_CLASSES = (1, 2, SHORT_STEP + 1, MEDIUM_STEP + 1, LONG_STEP)
