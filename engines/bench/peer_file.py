"""The GGUF file that llama.cpp runs in a comparison: the same weights, quantized by llama.cpp itself."""

import ctypes
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from chatui.engines.bench.llama_cpp_peer import import_llama_cpp
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.safetensors import list_tensors
from chatui.engines.quantization.packed_cache import source_key
from chatui.engines.sources.folder import weight_files
from chatui.kernels.layouts import widen

PEER_TYPES = {"int4": "Q4_0", "int8": "Q8_0", "none": "F16"}


def peer_file(folder: Path, quant: str, cache: Path, monitor: Monitor) -> tuple[Path, str]:
    """The file and the name of its type. It holds no tokenizer, as the benchmark feeds token ids."""
    api, config = import_llama_cpp(), read_json_object(folder / "config.json")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if config.get("model_type") != "llama" or rope.get("rope_type", "default") != "default" or quant not in PEER_TYPES:
        raise ChatuiError("Only plain Llama models are converted for llama.cpp. Name this one's file with --gguf.")
    kind = PEER_TYPES[quant]
    target = cache / f"{source_key(weight_files(folder))}-{kind}.gguf"
    if not target.exists():
        monitor.report(Progress(f"Converting to {kind} for llama.cpp (first time only)"))
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            wide, narrow = Path(scratch, "wide.gguf"), Path(scratch, "narrow.gguf")
            _write_float16(folder, {"rope_theta": 10000.0, **config, **rope}, wide)
            settings = api.llama_model_quantize_default_params()
            settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
            if api.llama_model_quantize(os.fsencode(wide), os.fsencode(narrow), ctypes.byref(settings)):
                raise ChatuiError(f"llama.cpp could not quantize the model. Check the free space in {cache}.")
            narrow.replace(target)
    return target, kind


def _write_float16(folder: Path, config: dict[str, Any], target: Path) -> None:
    import gguf

    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer = gguf.GGUFWriter(target, "llama", use_temp_file=True)
    counts = {
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": heads,
        "attention.head_count_kv": config.get("num_key_value_heads") or heads,
        **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), head_size),
    }
    for key, count in counts.items():
        writer.add_uint32(f"llama.{key}", count)
    writer.add_float32("llama.rope.freq_base", config["rope_theta"])
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    partners = np.arange(head_size).reshape(2, -1).T.ravel()  # llama.cpp rotates neighbouring rows.
    for path in weight_files(folder):
        for name, tensor in list_tensors(path).items():
            values = widen(tensor.read())
            if ".q_proj." in name or ".k_proj." in name:
                values = values.reshape(-1, head_size, *values.shape[1:])[:, partners].reshape(values.shape)
            if renamed := names.get_name(name, try_suffixes=(".weight", ".bias")):
                writer.add_tensor(renamed, values.astype(np.float16 if values.ndim == 2 else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
