"""What there is to know about a model without reading a weight."""

from msgspec import Struct

SHORT_CHAT_TOKENS = 256
"""The length at which speeds are estimated."""


class Sizes(Struct, frozen=True):
    """Bytes at one quantization, as pairs: with all that is not quantized in 32 bits, and in 16."""

    weights: tuple[int, int]
    step: tuple[int, int]
    """What is read to make one token."""


class Profile(Struct, frozen=True, kw_only=True):
    """A number that is not known is 0. `engine` is empty if none runs the model; `reason` explains any but native."""

    engine: str = ""
    reason: str = ""
    parameters: int = 0
    context: int = 0
    has_template: bool | None = None
    stored_quant: str | None = None
    sizes: dict[str, Sizes] = {}
    cache_values: int = 0
    """In the KV cache, for each token."""
    state_bytes: int = 0
    vocabulary: int = 0


def as_stored(weights: float, step: float) -> Sizes:
    return Sizes((int(weights), int(weights)), (int(step), int(step)))
