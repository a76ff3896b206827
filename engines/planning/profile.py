"""What the planner knows about a model, without reading a weight."""

from msgspec import Struct

from chatui.kernels.cache_spec import CacheSpec

SHORT_CHAT_TOKENS = 256
"""The length at which speeds are estimated."""
K_QUANT_GROWTH = 1.1
"""Repacking widens the scales of llama.cpp's K-quant blocks, and of other tools' formats by about as much."""


class WeightBytes(Struct, frozen=True, array_like=True):
    total: int
    per_token: int
    """What one decode step reads."""
    head: int = 0
    layers: tuple[int, ...] = ()
    """Of each layer. If empty, the layers count as equal parts of the total."""
    experts: tuple[int, ...] = ()
    """Of each layer's routed experts, in a mixture of experts."""
    experts_per_token: int = 0


class Sizes(Struct, frozen=True, array_like=True):
    """The weights at one quantization, with those that stay floats in 32 bits, and in 16."""

    float32: WeightBytes
    float16: WeightBytes

    def at(self, bf16: bool) -> WeightBytes:
        return self.float16 if bf16 else self.float32


class Profile(Struct, frozen=True, kw_only=True):
    """An unknown number is 0."""

    engine: str = ""
    """Empty if no engine runs the model."""
    reason: str = ""
    """Why the native engine does not."""
    parameters: int = 0
    context: int = 0
    """The context length that it was trained with."""
    preset_context: int = 0
    """Ollama's `num_ctx`, which applies unless the user sets a context."""
    has_template: bool | None = None
    stored_quant: str | None = None
    sizes: dict[str, Sizes] = {}
    """By quantization, the largest first, and then the stored one."""
    layers: int = 0
    hidden: int = 0
    vocabulary: int = 0
    caches: dict[int, CacheSpec] = {}
    """By the layer that fills each."""
    state_values: int = 0
    """In the recurrent layers' state."""
    has_mtp: bool = False
    is_gguf: bool = False
    mlx_type: str = ""
    """Its `model_type`, if its files are of a kind that mlx-lm reads."""
    whole_picture_tokens: int = 0
    """Of the largest picture, if that must be read in one step."""

    @property
    def timing_kind(self) -> str:
        """Models of one kind are faster on the same device of a Mac."""
        return f"{self.hidden}-{'packed' if self.stored_quant else 'floats'}"


ADAPTER_PROFILE = Profile(engine="its base model's")


def packed_sizes(total: float, per_token: float) -> Sizes:
    """For weights whose size does not depend on the width of floats."""
    weights = WeightBytes(int(total), int(per_token))
    return Sizes(weights, weights)


def float_sizes(parameters: int) -> Sizes:
    return Sizes(WeightBytes(4 * parameters, 4 * parameters), WeightBytes(2 * parameters, 2 * parameters))
