"""An mmproj file, in which llama.cpp keeps a vision tower, as transformers' config, processor settings and weights."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import transformers

from chatui.engines.core.errors import summary
from chatui.engines.core.files import damaged
from chatui.engines.formats.gguf.header import Header
from chatui.kernels.layouts import Floats, widen

Readers = dict[str, Callable[[], Floats]]


class Translation(NamedTuple):
    config: Any
    processor_settings: dict[str, Any]
    readers: Readers
    """By transformers' names. The tower gives each tensor its final shape."""


def translate(family: str, header: Header) -> Translation:
    try:
        return _TRANSLATORS[family](_File(header))
    except KeyError as error:
        raise damaged(header.files[0], f"it lacks {error.args[0]}") from error
    except Exception as error:  # transformers' configs refuse a value with many kinds of error.
        raise damaged(header.files[0], f"its settings do not fit together ({summary(error)})") from error


class _File:
    def __init__(self, header: Header) -> None:
        self.tensors, self._keys = header.tensors, header.metadata

    def key(self, name: str, default: Any = None) -> Any:
        name = f"clip.vision.{name}"
        return self._keys[name] if default is None else self._keys.get(name, default)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[name].shape

    def read(self, name: str) -> Floats:
        tensor = self.tensors[name]
        stored = tensor.stored.read()
        return (tensor.blocks.repack(stored).expand() if tensor.blocks else widen(stored)).reshape(tensor.shape)

    def renamed(self, names: Mapping[str, str]) -> Readers:
        """`names` maps the start of a tensor's name. A `#` stands for a layer's number."""
        readers: Readers = {}
        for start, theirs in names.items():
            pattern = re.compile(re.escape(start).replace(r"\#", r"(\d+)") + r"(?=\.|$)")
            for name in filter(pattern.match, self.tensors):
                readers[pattern.sub(theirs.replace("#", r"\1"), name)] = partial(self.read, name)
        return readers

    def config(self, model_type: str, vision: dict[str, Any], **settings: Any) -> Any:
        text = {"hidden_size": self.key("projection_dim"), "num_attention_heads": 1}  # Only the width is read.
        return transformers.AutoConfig.for_model(model_type, vision_config=vision, text_config=text, **settings)

    @property
    def normalisation(self) -> dict[str, Any]:
        return {"image_mean": self.key("image_mean"), "image_std": self.key("image_std")}


def _in_layers(prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"v.blk.#.{ours}": f"{prefix}.#.{theirs}" for ours, theirs in names.items()}


def _siglip(file: _File, prefix: str) -> tuple[dict[str, Any], Readers]:
    width, first, second = file.key("embedding_length"), "ffn_up", "ffn_down"
    if file.shape("v.blk.0.ffn_up.weight")[1] != width:  # Early converters swapped the two names.
        first, second = second, first
    vision = {
        "hidden_size": width,
        "intermediate_size": file.shape(f"v.blk.0.{first}.weight")[0],
        "num_hidden_layers": file.key("block_count"),
        "num_attention_heads": file.key("attention.head_count"),
        "image_size": file.key("image_size"),
        "patch_size": file.key("patch_size"),
        "layer_norm_eps": file.key("attention.layer_norm_epsilon"),
    }
    layer = {f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")}
    layer |= {"ln1": "layer_norm1", "ln2": "layer_norm2", first: "mlp.fc1", second: "mlp.fc2"}
    names = _in_layers(f"{prefix}.encoder.layers", layer) | {
        "v.patch_embd": f"{prefix}.embeddings.patch_embedding",
        "v.position_embd": f"{prefix}.embeddings.position_embedding",
        "v.post_ln": f"{prefix}.post_layernorm",
    }
    return vision, file.renamed(names)


def _idefics3(file: _File) -> Translation:
    vision, readers = _siglip(file, "vision_model")
    readers |= file.renamed({"mm.model.fc": "connector.modality_projection.proj"})
    tile = vision["image_size"]
    sizes = {
        "size": {"longest_edge": file.key("preproc_image_size", 4 * tile)},
        "max_image_size": {"longest_edge": tile},
    }
    config = file.config("idefics3", vision, scale_factor=file.key("projector.scale_factor"))
    return Translation(config, file.normalisation | sizes, readers)


def _gemma3(file: _File) -> Translation:
    vision, readers = _siglip(file, "vision_tower")
    readers |= file.renamed({"mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight"})
    readers["multi_modal_projector.mm_soft_emb_norm.weight"] = lambda: file.read("mm.soft_emb_norm.weight") - 1
    side = vision["image_size"]
    tokens = (side // vision["patch_size"] // file.key("projector.scale_factor", 4)) ** 2
    config = file.config("gemma3", vision, mm_tokens_per_image=tokens)
    return Translation(config, file.normalisation | {"size": {"height": side, "width": side}}, readers)


def _qwen(file: _File) -> Translation:
    patch, merge = file.key("patch_size"), file.key("spatial_merge_size", 2)
    deepstack = [index for index in range(file.key("block_count")) if f"v.deepstack.{index}.fc1.weight" in file.tensors]
    vision = {
        "hidden_size": file.key("embedding_length"),
        "intermediate_size": file.shape("v.blk.0.ffn_up.weight")[0],
        "depth": file.key("block_count"),
        "num_heads": file.key("attention.head_count"),
        "patch_size": patch,
        "spatial_merge_size": merge,
        "out_hidden_size": file.key("projection_dim"),
        "num_position_embeddings": file.shape("v.position_embd.weight")[0],
        "deepstack_visual_indexes": deepstack,
    }
    layer = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
    names = _in_layers("visual.blocks", layer | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}) | {
        "v.patch_embd.bias": "visual.patch_embed.proj.bias",
        "v.position_embd": "visual.pos_embed",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
    }
    for level, index in enumerate(deepstack):
        for ours, theirs in {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}.items():
            names[f"v.deepstack.{index}.{ours}"] = f"visual.deepstack_merger_list.{level}.{theirs}"
    readers = file.renamed(names)
    frames = "v.patch_embd.weight", "v.patch_embd.weight.1"
    readers["visual.patch_embed.proj.weight"] = lambda: np.stack([file.read(frame) for frame in frames], axis=2)
    # The file need not state the limits. These are Qwen's: 64 to 16,384 tokens.
    least, most = (tokens * (patch * merge) ** 2 for tokens in (64, 16384))
    size = {"shortest_edge": file.key("image_min_pixels", least), "longest_edge": file.key("image_max_pixels", most)}
    settings = file.normalisation | {"patch_size": patch, "merge_size": merge, "size": size}
    return Translation(file.config("qwen3_vl", vision), settings, readers)


def _channels_last(file: _File, name: str, side: int) -> Floats:
    """The file has a patch colour by colour, and transformers pixel by pixel."""
    return file.read(name).reshape(-1, 3, side * side).swapaxes(1, 2)


def _gemma4(file: _File) -> Translation:
    (head_size,) = file.shape("v.blk.0.attn_q_norm.weight")
    patches = {"patch_size": file.key("patch_size"), "pooling_kernel_size": file.key("projector.scale_factor", 3)}
    vision = patches | {
        "hidden_size": file.key("embedding_length"),
        "intermediate_size": file.shape("v.blk.0.ffn_up.weight")[0],
        "num_hidden_layers": file.key("block_count"),
        "num_attention_heads": file.key("attention.head_count"),
        "num_key_value_heads": file.shape("v.blk.0.attn_k.weight")[0] // head_size,
        "head_dim": head_size,
        "rms_norm_eps": file.key("attention.layer_norm_epsilon"),
        "position_embedding_size": file.shape("v.position_embd.weight")[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in file.tensors,
        "standardize": "v.std_bias" in file.tensors,
    }
    linears = {f"attn_{part}": f"self_attn.{part[0]}_proj" for part in ("q", "k", "v", "out")}
    linears |= {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
    layer = linears | {f"{ours}.weight": f"{theirs}.linear.weight" for ours, theirs in linears.items()}
    layer |= {
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    }
    names = _in_layers("vision_tower.encoder.layers", layer) | {
        "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        "v.std_bias": "vision_tower.std_bias",
        "v.std_scale": "vision_tower.std_scale",
        "mm.input_projection": "embed_vision.embedding_projection",
    }
    readers = file.renamed(names)
    patch_weight = partial(_channels_last, file, "v.patch_embd.weight", patches["patch_size"])
    readers["vision_tower.patch_embedder.input_proj.weight"] = patch_weight
    return Translation(file.config("gemma4", vision), patches, readers)


def _gemma4_unified(file: _File) -> Translation:
    patch, pooling = file.key("patch_size"), file.key("projector.scale_factor", 3)
    _, positions, width = file.shape("v.position_embd.weight")
    vision = {"patch_size": patch, "pooling_kernel_size": pooling, "mm_posemb_size": positions}
    vision |= {"mm_embed_dim": width, "output_proj_dims": width}
    readers = file.renamed(
        {
            "v.patch_embd.bias": "vision_embedder.patch_dense.bias",
            "v.patch_norm.2": "vision_embedder.patch_ln2",
            "v.patch_norm.3": "vision_embedder.pos_norm",
            "mm.input_projection": "embed_vision.embedding_projection",
        }
    )
    for ours, theirs in {
        "v.patch_embd.weight": "patch_dense.weight",
        "v.patch_norm.1.weight": "patch_ln1.weight",
        "v.patch_norm.1.bias": "patch_ln1.bias",
    }.items():
        readers[f"vision_embedder.{theirs}"] = partial(_channels_last, file, ours, patch * pooling)
    readers["vision_embedder.pos_embedding"] = lambda: file.read("v.position_embd.weight").swapaxes(0, 1)
    return Translation(file.config("gemma4_unified", vision), {}, readers)


_TRANSLATORS: dict[str, Callable[[_File], Translation]] = {
    "idefics3": _idefics3,
    "qwen3_vl": _qwen,
    "qwen3_5": _qwen,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4_unified,
}
