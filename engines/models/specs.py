"""The sizes and options that set one decoder apart from another. Every default is Llama's.

They are msgspec structs, because each dataclass would add a millisecond to the start.
"""

from typing import Literal

from msgspec import Struct

from chatui.engines.formats.bitnet import BitNet
from chatui.engines.models.rope import Rope
from chatui.kernels.ops import Activation


class AttentionSpec(Struct, frozen=True, kw_only=True):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    window: int = 0
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None
    """Whether queries and keys are normed head by head, or over the whole projection."""
    value_norm: bool = False
    values_from_keys: bool = False
    """There is no value projection: the key projection's output serves for both."""
    output_gate: bool = False
    sub_norm: bool = False
    """A norm before the output projection, as in BitNet."""
    kv_source_layer: int | None = None
    """The layer that fills this one's KV cache, where layers share one."""


class ConvolutionSpec(Struct, frozen=True, kw_only=True):
    kernel_size: int
    """The kernel size."""
    bias: bool = False


class DeltaNetSpec(Struct, frozen=True, kw_only=True):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel_size: int


class MlpSpec(Struct, frozen=True, kw_only=True):
    width: int
    bias: bool = False
    sub_norm: bool = False


class ExpertsSpec(Struct, frozen=True, kw_only=True):
    count: int
    top_k: int
    """How many experts each token is routed to (top-k)."""
    width: int
    normalize: bool = True
    """Whether the weights of the chosen experts are scaled to sum to 1."""


# A layer's first block: softmax attention, or the recurrent block that replaces it in a hybrid.
AnyAttentionSpec = AttentionSpec | ConvolutionSpec | DeltaNetSpec


class LayerSpec(Struct, frozen=True):
    """An attention block, then an MLP, a mixture of experts, or both in parallel."""

    attention: AnyAttentionSpec
    mlp: MlpSpec | None
    experts: ExpertsSpec | None = None


class Architecture(Struct, frozen=True, kw_only=True):
    family: str
    vocabulary: int
    hidden: int
    layer_specs: tuple[LayerSpec, ...]
    max_context: int
    epsilon: float
    activation: Activation = "silu"
    tied: bool = False
    """Whether the head shares the embedding's weights."""
    norms: Literal["before", "after", "around"] = "before"
    """Pre-norm, post-norm, or both (sandwich norm)."""
    norm_offset: float = 0.0
    """Added to the norms' weights, for the families that compute x * (1 + weight)."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    per_layer_input_size: int = 0
    """The width of each layer's share of the per-layer embeddings; 0 without them."""
    has_layer_scalar: bool = False
    """Whether each layer multiplies its output by a stored number."""
    bitnet: BitNet | None = None

    @property
    def layers(self) -> int:
        return len(self.layer_specs)
