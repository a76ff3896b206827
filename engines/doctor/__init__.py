"""What this machine offers, and whether the kernels are right on it."""
