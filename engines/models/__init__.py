"""Decoder architectures: their configs, their checkpoints and their forward pass."""
