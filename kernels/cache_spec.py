"""What one layer's KV cache keeps, and what that costs. The cache is paged, as in vLLM."""

from typing import NamedTuple

PAGE_TOKENS = 128
NO_PAGE = -1
"""In a page table, for positions that have slid out of the window."""
WINDOW_SLACK = 16
"""Positions that are kept behind a sliding window, so that going back a few tokens needs no snapshot."""
SCALE_BYTES = 4
MAX_HADAMARD_SIZE = 128


class CacheSpec(NamedTuple):
    """In int8, each key and value of a head is rotated, then rounded with one float32 scale: its largest size / 127.

    The rotation spreads outliers over the head. Attention rotates the queries alike, and its result back.
    """

    heads: int
    head_size: int
    window: int = 0
    """How many positions a query sees, its own included; 0 for all. Caches with one window share a page table."""
    int8: bool = False

    @property
    def hadamard_size(self) -> int:
        """Each run of this many elements is multiplied by Sylvester's orthonormal Hadamard matrix, its own inverse."""
        largest_power_of_two = self.head_size & -self.head_size
        return min(largest_power_of_two, MAX_HADAMARD_SIZE)

    def token_bytes(self, bf16: bool) -> int:
        float_bytes = 2 if bf16 else 4
        head_bytes = self.head_size + SCALE_BYTES if self.int8 else self.head_size * float_bytes
        return 2 * self.heads * head_bytes

    def pages(self, length: int, chunk_tokens: int) -> int:
        """The most that one sequence needs on its way to `length` tokens, in steps of up to `chunk_tokens`."""
        if not self.window:
            return pages_for(length)
        return min(pages_for(length), pages_for(self.window + WINDOW_SLACK + chunk_tokens) + 1)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def first_visible_page(position: int, window: int) -> int:
    """The first entry of a page table that a query at `position` reads."""
    return max(0, position - window + 1) // PAGE_TOKENS if window else 0
