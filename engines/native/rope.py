"""Rotary position embeddings, as a table of cosines and sines."""

from dataclasses import dataclass

import numpy as np

from chatui.kernels.layouts import Floats

KINDS = ("default", "linear", "llama3")


@dataclass(frozen=True, kw_only=True)
class Rope:
    size: int
    theta: float
    kind: str = "default"
    factor: float = 1.0
    original_context: int = 0
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0

    def frequencies(self) -> Floats:
        exponents = np.arange(0, self.size, 2, dtype=np.float32) / np.float32(self.size)
        plain: Floats = 1 / (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.kind == "linear":
            return plain / np.float32(self.factor)
        if self.kind == "llama3":
            turns = self.original_context * plain / (2 * np.pi)
            band = self.high_frequency_factor - self.low_frequency_factor
            kept = np.clip((turns - self.low_frequency_factor) / band, 0, 1)
            return (plain * (kept + (1 - kept) / self.factor)).astype(np.float32)
        return plain

    def angles(self, context: int) -> Floats:
        # In float32, as the models were trained.
        radians = np.outer(np.arange(context, dtype=np.float32), self.frequencies())
        return np.concatenate([np.cos(radians), np.sin(radians)], axis=1)
