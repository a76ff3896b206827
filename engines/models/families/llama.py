"""Llama, and the many models that share its architecture, such as SmolLM2."""

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.common import attention, biases, decoder, mlp
from chatui.engines.models.families.family import ConfigValues, Family, GgufMapping, Multimodal
from chatui.engines.models.specs import Architecture


def _describe(config: ModelConfig) -> Architecture:
    return decoder(config, attention(config, **biases(config)), mlp(config, bias=config.flag("mlp_bias")))


def _from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    """GGUF calls Mistral and Mixtral `llama` too; only the experts and the sliding window tell them apart."""
    if config.get("num_experts"):
        return {"model_type": "mixtral"}
    return {"model_type": "mistral"} if config.get("sliding_window") else {}


LLAMA = Family(
    model_type="llama",
    describe=_describe,
    template="mistral",  # Llama 2 uses [INST], as Mistral does. Llama 3 is recognised by its special tokens.
    gguf=GgufMapping("llama", _from_gguf, permutes_qk=True),
    renames={r"^model\.text_model\.": "model."},  # SmolVLM's.
    multimodal=Multimodal("idefics3", "llama", tied=False),
)
