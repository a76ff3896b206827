"""The GGUF file that llama.cpp runs in a comparison: the same weights, quantized by llama.cpp itself."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from chatui.engines.bench.llama_cpp_peer import import_llama_cpp
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.safetensors import list_tensors
from chatui.engines.models.checkpoints import open_checkpoint
from chatui.engines.quantization.packed_cache import source_key
from chatui.engines.sources.folder import weight_files
from chatui.engines.sources.model_files import files_at
from chatui.kernels.layouts import Floats, Matrix, widen

PEER_TYPES = {"int4": "Q4_0", "int8": "Q8_0", "none": "F16"}
IMATRIX_TYPE = "Q4_K_S"
_NOT_CONVERTED = "Only plain Llama models are converted for llama.cpp. Name this one's file with --gguf."


def peer_file(folder: Path, quant: str, cache: Path, monitor: Monitor) -> tuple[Path, str]:
    """The file and the name of its type. It holds no tokenizer, as the benchmark feeds token ids."""
    if quant not in PEER_TYPES:
        raise ChatuiError(_NOT_CONVERTED)
    return _quantized(folder, PEER_TYPES[quant], cache, monitor), PEER_TYPES[quant]


def imatrix_file(folder: Path, cache: Path, options: LoadOptions, monitor: Monitor) -> tuple[Path, str]:
    """Four bits as people download them. Its importance matrix comes from the text that calibrates int4."""
    importance = partial(_importance_matrix, folder, options, monitor)
    return _quantized(folder, IMATRIX_TYPE, cache, monitor, importance), f"{IMATRIX_TYPE}, imatrix"


def _quantized(
    folder: Path, kind: str, cache: Path, monitor: Monitor, importance: Callable[[], dict[str, Floats]] = dict
) -> Path:
    api, config = import_llama_cpp(), read_json_object(folder / "config.json")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if config.get("model_type") != "llama" or rope.get("rope_type", "default") != "default":
        raise ChatuiError(_NOT_CONVERTED)
    target = cache / f"{source_key(weight_files(folder))}-{kind}.gguf"
    if target.exists():
        return target
    monitor.report(Progress(f"Converting to {kind} for llama.cpp (first time only)"))
    cache.mkdir(parents=True, exist_ok=True)
    settings = api.llama_model_quantize_default_params()
    settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if columns := importance():
        floats, entry = ctypes.POINTER(ctypes.c_float), api.llama_model_imatrix_data
        entries = [entry(name.encode(), values.ctypes.data_as(floats), len(values)) for name, values in columns.items()]
        settings.imatrix = (entry * (len(entries) + 1))(*entries)  # An empty entry ends the list.
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        wide, narrow = Path(scratch, "wide.gguf"), Path(scratch, "narrow.gguf")
        _write_float16(folder, {"rope_theta": 10000.0, **config, **rope}, wide)
        if api.llama_model_quantize(os.fsencode(wide), os.fsencode(narrow), ctypes.byref(settings)):
            raise ChatuiError(f"llama.cpp could not quantize the model. Check the free space in {cache}.")
        narrow.replace(target)
    return target


def _importance_matrix(folder: Path, options: LoadOptions, monitor: Monitor) -> dict[str, Floats]:
    """By GGUF's name of each layer's matrices: the mean square of each input, as `llama-imatrix` takes it."""
    import gguf

    from chatui.engines.quantization.calibration import calibration_tokens, cpu_for_calibration, run_layers

    files, importance = files_at(folder), {}
    checkpoint = open_checkpoint(files)
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, checkpoint.arch.layers)

    def observe(names: Sequence[str], inputs: Floats) -> Iterator[Matrix]:
        for name in names:
            if ".layers." in name:
                importance[str(gguf_names.get_name(name, try_suffixes=(".weight",)))] = np.square(inputs).mean(axis=0)
        return (checkpoint.entries[name].read() for name in names)

    device = cpu_for_calibration(options.threads)
    for _ in run_layers(checkpoint.arch, checkpoint, calibration_tokens(files), observe, device, monitor):
        monitor.report(Progress("Taking an importance matrix for llama.cpp (first time only)"))
    return importance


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
