"""The sizes and options that set one decoder apart from another. Every default is Llama's.

They are msgspec structs, because each dataclass would add a millisecond to the start.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct

from chatui.engines.formats.bitnet import BitNet
from chatui.engines.models.rope import Rope
from chatui.kernels.cache_spec import CacheSpec
from chatui.kernels.ops import Activation

T = TypeVar("T")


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
    output_gate: Literal["element", "head"] | None = None
    """A sigmoid gate on the result, with a value for each element or for each head."""
    softcap: float = 0.0
    has_sinks: bool = False
    sub_norm: bool = False
    """A norm before the output projection, as in BitNet."""
    kv_source_layer: int | None = None
    """The layer that fills this one's KV cache, where layers share one."""

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.kv_heads, self.head_size, self.window)


class LatentAttentionSpec(Struct, frozen=True, kw_only=True):
    """DeepSeek's multi-head latent attention (MLA). Each query and key has a part with RoPE and a part without."""

    heads: int
    query_rank: int
    """0 if the query projection is not factored."""
    latent_size: int
    nope_size: int
    rope_size: int
    value_size: int
    rope: Rope
    interleaved_rope: bool
    bias: bool = False

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(1, self.latent_size + self.rope_size)


class ConvolutionSpec(Struct, frozen=True, kw_only=True):
    kernel_size: int
    bias: bool = False


class DeltaNetSpec(Struct, frozen=True, kw_only=True):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel_size: int


class MambaSpec(Struct, frozen=True, kw_only=True):
    heads: int
    head_size: int
    state_size: int
    groups: int
    kernel_size: int
    convolution_bias: bool
    projection_bias: bool


class MlpSpec(Struct, frozen=True, kw_only=True):
    width: int
    bias: bool = False
    sub_norm: bool = False
    gated: bool = True


class RouterSpec(Struct, frozen=True, kw_only=True):
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    """Whether the weights of the chosen experts are scaled to sum to 1."""
    scale: float = 1.0
    bias: bool = False
    selection_bias: bool = False
    """A stored bias on the sigmoids, which changes the choice but not the weights."""


class SwigluClamp(NamedTuple):
    alpha: float
    limit: float


class ExpertsSpec(Struct, frozen=True, kw_only=True):
    count: int
    width: int
    router: RouterSpec
    bias: bool = False
    gated: bool = True
    clamp: SwigluClamp | None = None
    latent_size: int = 0
    """If set, the routed experts work between projections to this width and back."""
    shared: MlpSpec | None = None
    """An expert that every token goes through."""
    shared_gate: bool = False


class ParallelExpertsSpec(Struct, frozen=True):
    """Gemma 4's MLP and experts side by side, each between norms of its own."""

    mlp: MlpSpec
    experts: ExpertsSpec


class PerLayerInputSpec(Struct, frozen=True):
    size: int


# Softmax attention, or the recurrent module that replaces it in a hybrid.
MixerSpec = AttentionSpec | LatentAttentionSpec | ConvolutionSpec | DeltaNetSpec | MambaSpec
ModuleSpec = MixerSpec | MlpSpec | ExpertsSpec | ParallelExpertsSpec | PerLayerInputSpec


class BlockSpec(Struct, frozen=True):
    """hidden += norm_after(module(norm_before(hidden))). A norm is given by its name within the layer."""

    module: ModuleSpec
    norm_before: str | None = None
    norm_after: str | None = None


LayerSpec = tuple[BlockSpec, ...]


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
    mtp_layer: LayerSpec | None = None
    """That of the multi-token prediction head, if the weights have one. Its number follows the last layer's."""

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @property
    def all_layer_specs(self) -> tuple[LayerSpec, ...]:
        return (*self.layer_specs, self.mtp_layer) if self.mtp_layer else self.layer_specs

    def modules(self, kind: type[T]) -> Iterator[tuple[int, T]]:
        """The specs of one kind, each with its layer's index."""
        for index, blocks in enumerate(self.all_layer_specs):
            for block in blocks:
                module = block.module
                parts = (module.mlp, module.experts) if isinstance(module, ParallelExpertsSpec) else (module,)
                yield from ((index, part) for part in parts if isinstance(part, kind))
