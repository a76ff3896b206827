"""BitNet b1.58: Llama with a norm before each output projection. `formats/bitnet.py` reads its ternary weights."""

from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, biases, decoder, mlp
from chatui.engines.models.families.family import Family
from chatui.engines.models.specs import Architecture


def _describe(config: ModelConfig) -> Architecture:
    return decoder(config, attention(config, sub_norm=True, **biases(config)), mlp(config, sub_norm=True))


BITNET = Family(
    model_type="bitnet",
    describe=_describe,
    template="bitnet",
    defaults={"rms_norm_eps": 1e-5, "num_key_value_heads": 5, "rope_theta": 5e5, "hidden_act": "relu2"},
    ignores_auto_map=True,
)
