"""Phi-3 and Phi-4: fused projections, a sliding window, and partial RoPE or LongRoPE."""

from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, decoder
from chatui.engines.models.families.family import Family, GgufMapping
from chatui.engines.models.families.rope_settings import SLIDING, RopeOptions
from chatui.engines.models.specs import Architecture

_ROPE = RopeOptions(allows_partial=True, longrope_aliases=("su", "yarn"))  # Early configs used these names.


def _describe(config: ModelConfig) -> Architecture:
    return decoder(config, attention(config, SLIDING, _ROPE))


PHI3 = Family(
    model_type="phi3",
    describe=_describe,
    template="phi3",
    defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
    gguf=GgufMapping("phi3", tensors={"ffn_up": "mlp.gate_up_proj"}),
    ignores_auto_map=True,
)
