"""The sizes and options that set one decoder apart from another. Every default is Llama's."""

from dataclasses import dataclass
from typing import Literal

from chatui.engines.formats.bitnet import BitNet
from chatui.engines.models.rope import Rope
from chatui.kernels.ops import Activation


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    window: int = 0
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None
    value_norm: bool = False
    values_from_keys: bool = False
    output_gate: bool = False
    sub_norm: bool = False
    cache_of: int | None = None
    """The layer that fills this one's KV cache, where layers share one."""


@dataclass(frozen=True, kw_only=True)
class ConvolutionSpec:
    taps: int
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    width: int
    bias: bool = False
    sub_norm: bool = False


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: int
    chosen: int
    width: int
    normalize: bool = True


MixerSpec = AttentionSpec | ConvolutionSpec | DeltaNetSpec


@dataclass(frozen=True)
class LayerSpec:
    """A layer mixes tokens, then transforms each with an MLP, with experts, or with both side by side."""

    mixer: MixerSpec
    mlp: MlpSpec | None
    experts: ExpertsSpec | None = None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str
    vocabulary: int
    hidden: int
    layer_specs: tuple[LayerSpec, ...]
    max_context: int
    epsilon: float
    activation: Activation = "silu"
    tied: bool = False
    norms: Literal["before", "after", "around"] = "before"
    """Where each branch of a layer is normed."""
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    layer_input_size: int = 0
    """The width of the embedding that each layer gets for itself."""
    scales_layers: bool = False
    bitnet: BitNet | None = None

    @property
    def layers(self) -> int:
        return len(self.layer_specs)
