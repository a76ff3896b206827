"""Whether a model has a vision tower that chatui runs, and how it takes pictures. It reads only headers."""

from typing import Any, NamedTuple

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.pictures import PictureFormat
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.gguf.header import Header, read_gguf
from chatui.engines.sources.model_files import GgufFiles, ModelFiles

MAX_BIDIRECTIONAL_TOKENS = 280

_QWEN = PictureFormat("<|image_pad|>", "<|image_pad|>", ("<|vision_start|>", "<|vision_end|>"))
_GEMMA4 = PictureFormat("<|image|>", "<|image|>")


class _Family(NamedTuple):
    model_types: tuple[str, ...]
    tensor_part: str
    """It is in the names of the tower's tensors, in safetensors."""
    projector_type: str
    gguf_architectures: tuple[str, ...]
    format: PictureFormat


_FAMILIES = {
    "idefics3": _Family(("idefics3",), "vision_model.", "idefics3", ("llama",), PictureFormat("<image>", "<image>")),
    "qwen3_vl": _Family(
        ("qwen3_vl", "qwen3_vl_moe"),
        "visual.",
        "qwen3vl_merger",
        ("qwen3vl", "qwen3vlmoe"),
        _QWEN._replace(mrope_section=(24, 20, 20)),
    ),
    "qwen3_5": _Family(
        ("qwen3_5", "qwen3_5_moe"),
        "visual.",
        "qwen3vl_merger",
        ("qwen35", "qwen35moe"),
        _QWEN._replace(mrope_section=(11, 11, 10)),
    ),
    "gemma3": _Family(
        ("gemma3",),
        "vision_tower.",
        "gemma3",
        ("gemma3",),
        PictureFormat("<start_of_image>", "<image_soft_token>", bidirectional="all"),
    ),
    "gemma4": _Family(("gemma4",), "vision_tower.", "gemma4v", ("gemma4",), _GEMMA4),
    "gemma4_unified": _Family(("gemma4_unified",), "patch_dense.", "gemma4uv", ("gemma4",), _GEMMA4),
}


class TowerSource(NamedTuple):
    family: str
    format: PictureFormat
    files: ModelFiles
    mmproj: Header | None = None

    @property
    def whole_picture_tokens(self) -> int:
        return 0 if self.format.bidirectional == "none" else MAX_BIDIRECTIONAL_TOKENS


def find_tower(files: ModelFiles, monitor: Monitor) -> TowerSource | None:
    return _in_mmproj(files, monitor) if isinstance(files, GgufFiles) else _in_folder(files)


def _in_folder(files: ModelFiles) -> TowerSource | None:
    for name, family in _FAMILIES.items():
        is_family = files.config.get("model_type") in family.model_types
        if is_family and any(family.tensor_part in tensor for tensor in files.stored_tensors):
            text = files.config.get("text_config", {})
            rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
            default = "vision" if name == "gemma4_unified" else None
            is_bidirectional = text.get("use_bidirectional_attention", default) == "vision"
            return TowerSource(name, _format(family, rope.get("mrope_section"), is_bidirectional), files)
    return None


def _in_mmproj(files: GgufFiles, monitor: Monitor) -> TowerSource | None:
    architecture = files.config.get("general.architecture")
    families = {name: family for name, family in _FAMILIES.items() if architecture in family.gguf_architectures}

    def setting(key: str) -> Any:
        return files.config.get(f"{architecture}.{key}")

    for path in files.projectors if families else ():
        try:
            mmproj = read_gguf(path)
        except ChatuiError as error:
            monitor.notice(f"The model's mmproj file is not used. {error}")
            continue
        keys = mmproj.metadata
        kind = keys.get("clip.vision.projector_type") or keys.get("clip.projector_type")
        fits = keys.get("clip.vision.projection_dim") == setting("embedding_length")
        for name, family in families.items():
            if fits and kind == family.projector_type and family.format.placeholder in files.tokenizer.controls:
                # GGUF has no key for it. The Gemma 4 models with per-layer embeddings are the causal ones.
                is_bidirectional = not setting("embedding_length_per_layer_input")
                form = _format(family, setting("rope.dimension_sections"), is_bidirectional)
                if form.token not in files.tokenizer.controls:  # Some files of Gemma 3 end their vocabulary before it.
                    form = form._replace(token="<pad>")
                return TowerSource(name, form, files, mmproj)
    return None


def _format(family: _Family, mrope_section: list[int] | None, is_bidirectional: bool) -> PictureFormat:
    if family.format.mrope_section and mrope_section:
        return family.format._replace(mrope_section=tuple(mrope_section[:3]))
    if family.format is _GEMMA4 and is_bidirectional:
        return family.format._replace(bidirectional="sliding")
    return family.format
