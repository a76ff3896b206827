"""The Triton kernels. A step is recorded as a list of launches, and short steps are replayed as CUDA graphs."""
