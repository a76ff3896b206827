"""All that the native engine knows about one family of decoders."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct, field

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.specs import Architecture

ConfigValues = dict[str, Any]


class GgufMapping(Struct, frozen=True):
    """How a family's GGUF files differ from the shared tables in `checkpoints/gguf_config.py` and `gguf_names.py`."""

    architecture: str | None = None
    """Its `general.architecture`. None if it has no GGUF form, or if another family's `adjust` switches to it."""
    adjust: Callable[[ModelConfig, Header], ConfigValues] | None = None
    """Returns changes to the config that was translated key by key. None drops a key."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """From GGUF's metadata keys, without the architecture in front, to those of config.json."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """From GGUF's tensor names to Hugging Face's, without the layer in front. Without `.weight`, it covers `.bias`."""
    permutes_qk: bool = False
    """Whether the converter interleaves the rows of the query and key projections for llama.cpp's RoPE."""
    tiles_value_heads: bool = False
    """Whether the converter reorders DeltaNet's value heads."""
    aliases: tuple[str, ...] = ()
    """Other values of `general.architecture`, such as Ollama's."""


class Multimodal(Struct, frozen=True):
    """A model type that holds a family's decoder under `text_config`."""

    model_type: str
    text_type: str
    """The decoder's `model_type`, where `text_config` does not say."""
    tied: bool
    """The default of `tie_word_embeddings`."""


class Family(Struct, frozen=True, kw_only=True):
    model_type: str
    describe: Callable[[ModelConfig], Architecture]
    template: str
    """The built-in chat template for files that lack their own."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values of absent config keys, where they differ from Llama's."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """From patterns in the family's safetensors names to Llama's names."""
    gguf: GgufMapping = GgufMapping()
    multimodal: Multimodal | None = None
    ignores_auto_map: bool = False
    """Its published configs still name remote code, which transformers has since built in."""
    may_have_mtp: bool = False
    """Whether its weights may hold an MTP head, whose layer is like its last attention layer."""
