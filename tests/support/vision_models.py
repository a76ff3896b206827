"""Small random models that can see, as transformers saves them and as a GGUF file with an mmproj file."""

import json
import re

import gguf
import numpy as np
import torch
import transformers

from support.families import QWEN_VISION, case_config, randomize
from support.gguf_conversion import convert
from support.gguf_files import GGUF_CASES, vocabulary_keys, write_gguf
from support.scripted import byte_backend

_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'PICTURE' }}{% endfor %}{% endif %};{% endfor %}"
)
IMAGE_ID = 260
_TOKENS = {
    "qwen": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    "gemma3": ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
    "gemma4": ["<|image>", "<|image|>", "<image|>"],
}
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA4 = _SIZES | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "position_embedding_size": 256}
_VISION = {
    "gemma3": _SIZES | {"image_size": 128, "patch_size": 4, "vision_use_head": False},
    "gemma4": _GEMMA4 | {"use_clipped_linears": True},
    "gemma4-experts": _GEMMA4 | {"standardize": True},
    "gemma4_unified": {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 128},
}
_PROJECTOR_TYPES = {"gemma3": "gemma3", "gemma4": "gemma4v", "gemma4_unified": "gemma4uv", "idefics3": "idefics3"}


def save_seeing(folder, case):
    """Returns the module, and a function from images to its inputs."""
    kind, model_type = "qwen" if "qwen" in case else case[:6], case.partition("-")[0]
    changes = GGUF_CASES.get(case, ("", {}))[1] | {"vocab_size": 262, "max_position_embeddings": 2048}
    if kind == "qwen":
        vision = QWEN_VISION | {"depth": 2, "patch_size": 4, "num_position_embeddings": 36}
        vision["deepstack_visual_indexes"] = [0, 1] if "vl" in case else []
        changes |= {"num_hidden_layers": 3} if "vl" in case else {}
        settings = {"vision_start_token_id": 259, "image_token_id": IMAGE_ID, "vision_end_token_id": 261}
    elif kind == "gemma3":
        vision, settings = _VISION[case], {"image_token_index": IMAGE_ID}
        changes |= {"final_logit_softcapping": None}  # transformers applies it only in a text model.
    else:
        vision, settings = _VISION[case], {"image_token_id": IMAGE_ID}
        changes |= {"pad_token_id": 0} | ({"vocab_size_per_layer_input": 262} if case == "gemma4" else {})
        changes |= {"use_bidirectional_attention": None if case == "gemma4" else "vision"}
    text = case_config(case, **changes).to_dict()
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=dict(vision), **settings)
    module = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    for name, limit in module.named_buffers():
        if name.endswith("put_min"):
            limit.neg_()
    module.save_pretrained(folder)
    processor = _processor(kind)
    processor.save_pretrained(folder)
    backend = byte_backend()
    backend.add_special_tokens(_TOKENS[kind])
    backend.save(str(folder / "tokenizer.json"))
    picture = {"qwen": "".join(_TOKENS[kind]), "gemma3": "<start_of_image>", "gemma4": "<|image|>"}[kind]
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("PICTURE", picture))

    def inputs(ids, images):
        large_patches = {"patch_size": 6, "pooling_kernel_size": 1} if case == "gemma4_unified" else {}
        pixels = processor(images, return_tensors="pt", **large_patches)
        types = {"token_type_ids" if kind == "gemma3" else "mm_token_type_ids": (ids == IMAGE_ID).int()}
        if (
            case == "gemma4_unified"
        ):  # Its `forward` also looks ahead in full attention; `generate` and llama.cpp do not.
            shaped = torch.zeros(*ids.shape, 1)
            types["attention_mask"] = module.create_masks_for_generate(config, shaped, None, None, None, **types)
        return types | {name: value for name, value in pixels.items() if not name.startswith("num_")}

    return module, inputs


def _processor(kind):
    from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
    from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    if kind == "qwen":
        return Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 4096, "longest_edge": 40_000})
    if kind == "gemma3":
        return Gemma3ImageProcessorPil(size={"height": 128, "width": 128})
    return Gemma4ImageProcessorPil(patch_size=2)


class _Decoder:
    """A module without its tower, as `convert` wants it."""

    def __init__(self, module):
        self.model = getattr(module.model, "language_model", None) or module.model.text_model
        self._tensors = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        self._tensors["lm_head.weight"] = module.lm_head.weight.detach()

    def state_dict(self):
        return self._tensors


def write_decoder(path, module, architecture, more_keys):
    config = json.loads(module.config.to_json_string(use_diff=False))
    keys, tensors = convert(_Decoder(module), config, architecture)
    return write_gguf(path, keys | more_keys, tensors)


def as_gguf(folder, module, case):
    """Of a model that `save_seeing` has written into `folder`."""
    keys = vocabulary_keys() | {"tokenizer.chat_template": (folder / "chat_template.jinja").read_text()}
    keys["tokenizer.ggml.tokens"] += _TOKENS["qwen" if "qwen" in case else case[:6]]
    keys["tokenizer.ggml.token_type"] += [3] * 3
    write_mmproj(folder / "mmproj-F32.gguf", module, json.loads((folder / "preprocessor_config.json").read_text()))
    return write_decoder(folder / "model.gguf", module, GGUF_CASES[case][0], keys)


def write_mmproj(path, module, processor, quant=None):
    config, vision = module.config, module.config.vision_config.to_dict()
    keys = {
        "projection_dim": config.text_config.hidden_size,
        "image_size": vision.get("image_size", 224),
        "patch_size": vision["patch_size"],
        "embedding_length": vision.get("hidden_size") or vision["mm_embed_dim"],
        "feed_forward_length": vision.get("intermediate_size", 0),
        "block_count": vision.get("depth") or vision.get("num_hidden_layers", 0),
        "attention.head_count": vision.get("num_heads") or vision.get("num_attention_heads", 0),
        "attention.layer_norm_epsilon": vision.get("layer_norm_eps", 1e-6),
        "image_mean": processor["image_mean"],
        "image_std": processor["image_std"],
        "projector.scale_factor": {"idefics3": 4, "gemma3": 2}.get(config.model_type),
        "preproc_image_size": 2048 if config.model_type == "idefics3" else None,
    }
    keys = {f"clip.vision.{key}": value for key, value in keys.items()}
    keys |= {"general.architecture": "clip", "clip.has_vision_encoder": True, "clip.use_gelu": True}
    keys["clip.projector_type"] = _PROJECTOR_TYPES.get(config.model_type, "qwen3vl_merger")
    tensors = {}
    for name, tensor in module.model.state_dict().items():
        if not name.startswith(("language_model", "text_model")):
            tensors |= _mmproj_tensors(name, torch.atleast_1d(tensor).numpy(), vision)
    return write_gguf(path, keys, tensors, quant)


# The names that the `gguf` package lacks, or has in another spelling.
_NAMES = {
    r"visual\.merger\.norm": "v.post_ln",
    r"visual\.merger\.linear_fc1": "mm.0",
    r"visual\.merger\.linear_fc2": "mm.2",
    r"visual\.deepstack_merger_list\.(\d)\.(?:linear_)?": r"v.deepstack.\1.",
    r"multi_modal_projector\.mm_input_projection_": "mm.input_projection.",
    r"embed_vision\.(multimodal_embedder\.)?embedding_projection": "mm.input_projection",
    r"embed_vision\.patch_ln(\d)": r"v.patch_norm.\1",
    r"embed_vision\.pos_norm": "v.patch_norm.3",
    r".*\.(patch_dense|input_proj)": "v.patch_embd",
    r".*\.(pos_embedding|position_embedding_table)$": "v.position_embd.weight",
    r"vision_tower\.std_": "v.std_",
}


def _mmproj_tensors(name, values, vision):
    if name == "visual.patch_embed.proj.weight":
        return {"v.patch_embd.weight": values[:, :, 0], "v.patch_embd.weight.1": values[:, :, 1]}
    if re.search(r"input_proj\.weight|patch_dense\.weight|patch_ln1", name):
        by_colour = values.reshape(*values.shape[:-1], -1, 3).swapaxes(-1, -2)
        side = vision["patch_size"]
        values = by_colour.reshape((-1, 3, side, side) if "input_proj" in name else values.shape)
    if name.endswith("pos_embedding"):
        values = values.swapaxes(0, 1)
    if "soft_emb_norm" in name:
        values = values + np.float32(1)
    for pattern, replacement in _NAMES.items():
        if re.match(pattern, name):
            return {re.sub(pattern, replacement, name): values}
    if "head_dim" in vision:
        name = name.replace("vision_tower.encoder.", "vision_model.model.").replace(".linear.", ".")
    name = name.replace("vision_tower.", "vision_tower.vision_model.")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 32)
    suffixes = ".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"
    return {names.get_name(name, suffixes) or names.get_name(f"model.{name}", suffixes) or name: values}
