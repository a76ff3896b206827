"""OLMo 2: norms after each branch, and QK-norm over whole projections. OLMo 3 adds sliding-window layers."""

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, biases, decoder, layer_types
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping
from chatui.engines.models.families.gguf_helpers import sliding_layers
from chatui.engines.models.families.rope_settings import FULL, SLIDING, RopeOptions
from chatui.engines.models.specs import Architecture

_PERIOD = 4  # In OLMo 3, every fourth layer is full attention.


def _olmo2(config: ModelConfig) -> Architecture:
    return decoder(config, attention(config, qk_norm="projection", **biases(config)), norms="after")


def _olmo3(config: ModelConfig) -> Architecture:
    kinds = layer_types(config, lambda index: (index + 1) % _PERIOD != 0)
    rope = RopeOptions(local_theta=config.number("rope_theta"))
    blocks = [attention(config, kind, rope, qk_norm="projection", **biases(config)) for kind in kinds]
    return decoder(config, blocks, norms="after")


def _from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    """GGUF calls OLMo 3 `olmo2` too; only the sliding window tells them apart."""
    if not config.get("sliding_window"):
        return {}
    local_theta = config.get("rope_local_base_freq", config.get("rope_theta"))
    return {
        "model_type": "olmo3",
        "rope_parameters": {FULL: {}, SLIDING: {"rope_theta": local_theta}},
        "rope_local_base_freq": None,
        **sliding_layers(config, _PERIOD),
    }


OLMO2 = Family(
    model_type="olmo2",
    describe=_olmo2,
    template="olmo",
    defaults={"rms_norm_eps": 1e-5},
    gguf=GgufMapping("olmo2", _from_gguf, aliases=("olmo3",)),
)
OLMO3 = Family(
    model_type="olmo3",
    describe=_olmo3,
    template="chatml",
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096},
)
