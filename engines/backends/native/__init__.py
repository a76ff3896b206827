"""Our own forward pass, on our own kernels."""
