"""Makes a profile from a model's files, or from its config and the sizes of its files."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from chatui.engines.core.errors import ChatuiError
from chatui.engines.formats.gguf.files import tag_of
from chatui.engines.formats.prequantized import quantization_method
from chatui.engines.hardware import llama_cpp_gpu
from chatui.engines.models.allocator import ShapeRecorder
from chatui.engines.models.architecture import Architecture, Unsupported, inspect_config
from chatui.engines.models.checkpoints import open_checkpoint
from chatui.engines.models.checkpoints.gguf_config import architecture_from_keys
from chatui.engines.models.decoder import record_shapes
from chatui.engines.models.specs import AttentionSpec, LatentAttentionSpec
from chatui.engines.planning.engine_choice import mlx_runs_on_the_gpu, mlx_type_of
from chatui.engines.planning.planner import QUANTS
from chatui.engines.planning.profile import K_QUANT_GROWTH, Profile, Sizes, WeightBytes, float_sizes, packed_sizes
from chatui.engines.planning.transformers_support import refusal
from chatui.engines.planning.weight_sizes import weight_sizes
from chatui.engines.quantization.bit_widths import BITS_PER_WEIGHT
from chatui.engines.sources.model_files import GgufFiles, ModelFiles
from chatui.kernels.cache_spec import CacheSpec

_FLOAT_TAGS = ("F16", "FP16", "BF16", "F32", "FP32")
_PACKED_BELOW_BYTES = 1.6  # For each parameter. Files of floats take at least 2.
_EXPANSION = {"fp8": 2.0, "mxfp4": 16 / 4.25}  # transformers turns these into bfloat16, unless the GPU has kernels.
_ASSUMED_VOCABULARY = 100_000
_MOST_LAYERS = 10_000  # A config that claims more is damaged.


def from_files(files: ModelFiles) -> Profile:
    """Reads only headers, and so never imports torch."""
    has_template = files.has_template
    try:
        checkpoint = open_checkpoint(files)
        profile = native_profile(checkpoint.arch, checkpoint.tensor_info)
    except Unsupported as error:
        if isinstance(files, GgufFiles):
            profile = _unsupported_gguf(files.config, error, files.parameters, files.path.name, _file_bytes(files))
        else:
            profile = transformers_profile(files, error.unsupported, _count_parameters(files))
    return with_file_facts(replace(profile, has_template=has_template), files)


def with_file_facts(profile: Profile, files: ModelFiles) -> Profile:
    """What decides whether an outside engine can read it."""
    if isinstance(files, GgufFiles):
        return replace(profile, is_gguf=True)
    is_packed_by_us = profile.stored_quant and not quantization_method(files.config)
    return replace(profile, mlx_type="" if is_packed_by_us else mlx_type(files))


def mlx_type(files: ModelFiles) -> str:
    """As in `Profile`."""
    names = [path.name for path in files.weight_files]
    is_plain = not (files.adapter or files.code) and files.path.is_dir() and files.is_safetensors
    return mlx_type_of(files.config) if is_plain and all(name.startswith("model") for name in names) else ""


def from_config(
    config: dict[str, Any], origin: Path, file_bytes: int, in_safetensors: bool, parameters: int
) -> Profile:
    profile = _from_config(config, origin, file_bytes, in_safetensors, parameters)
    is_readable = in_safetensors and (not profile.stored_quant or quantization_method(config))
    return replace(profile, mlx_type=mlx_type_of(config) if is_readable else "")


def _from_config(
    config: dict[str, Any], origin: Path, file_bytes: int, in_safetensors: bool, parameters: int
) -> Profile:
    arch, unsupported = inspect_config(config, origin)
    if not in_safetensors:
        unsupported.append("the weights are not in safetensors files")
    if arch is None or unsupported:
        return _from_usual_keys(config, unsupported, file_bytes, parameters)
    profile = native_profile(arch, record_shapes(arch))
    if file_bytes and arch.bitnet:
        return _quantized(profile, "ternary", min(file_bytes, profile.sizes["int4"].float16.total))
    if file_bytes and (method := quantization_method(config)):
        return _quantized(profile, method.upper(), file_bytes * K_QUANT_GROWTH)
    if file_bytes and file_bytes < _PACKED_BELOW_BYTES * profile.parameters:
        return _quantized(profile, "packed", file_bytes)
    return profile


def from_gguf_keys(keys: dict[str, Any], name: str, file_bytes: int, parameters: int) -> Profile:
    """The leading keys may not give the vocabulary, so the weights go by the file's size."""
    try:
        arch = architecture_from_keys(keys, Path(name))
    except Unsupported as error:
        return _unsupported_gguf(keys, error, parameters, name, file_bytes)
    profile, tag = native_profile(arch, record_shapes(arch)), tag_of(name)
    vocabulary = max(arch.vocabulary, _ASSUMED_VOCABULARY)
    profile = replace(profile, parameters=parameters or profile.parameters, vocabulary=vocabulary, is_gguf=True)
    if tag not in _FLOAT_TAGS:
        growth = K_QUANT_GROWTH if "_K" in tag else 1
        return _quantized(profile, "GGUF" if tag == name else tag, file_bytes * growth)
    is_bf16 = "16" in tag
    scale = file_bytes / profile.sizes["none"].at(is_bf16).total
    sizes = {
        quant: Sizes(_scaled(sizes.float32, scale), _scaled(sizes.float16, scale))
        for quant, sizes in profile.sizes.items()
    }
    return replace(profile, sizes=sizes)


def native_profile(arch: Architecture, tensor_info: ShapeRecorder) -> Profile:
    stored = tensor_info.stored_quant
    quants = [] if stored == "ternary" else list(QUANTS)
    if stored and stored not in quants:
        quants.append(stored)
    return Profile(
        engine="native",
        parameters=tensor_info.parameters,
        context=arch.max_context,
        stored_quant=stored,
        sizes={quant: weight_sizes(arch, tensor_info, quant) for quant in quants},
        layers=arch.layers,
        hidden=arch.hidden,
        vocabulary=arch.vocabulary,
        caches=dict(zip(_layers_that_fill_a_cache(arch), tensor_info.caches, strict=True)),
        state_values=tensor_info.state_values,
        has_mtp=arch.mtp_layer is not None,
    )


def transformers_profile(files: ModelFiles, unsupported: Sequence[str], parameters: int) -> Profile:
    """With no count of `parameters`, it follows from the sizes of the files."""
    return _from_usual_keys(files.config, unsupported, _file_bytes(files), parameters)


def _file_bytes(files: ModelFiles) -> int:
    return sum(path.stat().st_size for path in files.weight_files)


def custom_code_profile(parameters: int) -> Profile:
    """Only the built module knows its shape."""
    return Profile(engine="checkpoint", parameters=parameters, sizes=_sizes_by_count(parameters))


def _layers_that_fill_a_cache(arch: Architecture) -> list[int]:
    plain = [index for index, spec in arch.modules(AttentionSpec) if spec.kv_source_layer in (None, index)]
    return sorted([*plain, *(index for index, _ in arch.modules(LatentAttentionSpec))])


def _quantized(profile: Profile, quant: str, size: float) -> Profile:
    """A step reads the same share of it as of the int4 model."""
    int4 = profile.sizes["int4"].float16
    per_token = size * min(int4.per_token / int4.total, 1)
    return replace(profile, stored_quant=quant, sizes={quant: packed_sizes(size, per_token)})


def _scaled(weights: WeightBytes, scale: float) -> WeightBytes:
    return WeightBytes(int(weights.total * scale), int(weights.per_token * scale))


def _unsupported_gguf(keys: dict[str, Any], error: Unsupported, parameters: int, name: str, file_bytes: int) -> Profile:
    """For the llama.cpp engine, from the keys that most architectures use."""

    def count(key: str) -> int:
        return _first_count(keys, f"{keys.get('general.architecture')}.{key}")

    layers, hidden, heads = (
        min(count("block_count"), _MOST_LAYERS),
        count("embedding_length"),
        count("attention.head_count"),
    )
    head_size = count("attention.key_length") or hidden // max(heads, 1)
    cache = CacheSpec(count("attention.head_count_kv") or heads, head_size)
    quant, is_installed = "GGUF" if tag_of(name) == name else tag_of(name), llama_cpp_gpu.is_installed()
    return Profile(
        engine="llama.cpp" if is_installed else "",
        reason=str(error) if is_installed else f"{error} llama.cpp may: run `{llama_cpp_gpu.INSTALL_COMMAND}`.",
        parameters=parameters,
        context=count("context_length"),
        stored_quant=quant,
        sizes={quant: packed_sizes(file_bytes, file_bytes)},
        layers=layers,
        hidden=hidden,
        caches=dict.fromkeys(range(layers), cache) if heads and head_size else {},
        is_gguf=True,
    )


def _from_usual_keys(config: dict[str, Any], unsupported: Sequence[str], file_bytes: int, parameters: int) -> Profile:
    """For the transformers engine, from the keys that most configs use."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    layers, hidden = _first_count(text, "num_hidden_layers", "n_layer"), _first_count(text, "hidden_size", "n_embd")
    caches = {}
    if heads := _first_count(text, "num_attention_heads", "n_head"):
        kv_heads = _first_count(text, "num_key_value_heads") or heads
        head_size = _first_count(text, "head_dim") or hidden // heads
        if head_size and layers <= _MOST_LAYERS:
            caches = dict.fromkeys(range(layers), CacheSpec(kv_heads, head_size))
    method = quantization_method(config)
    if method:
        size = file_bytes * _EXPANSION.get(method, 1)
        parameters, sizes = 0, {"none": packed_sizes(size, size)}
    else:
        dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
        parameters = parameters or file_bytes // (4 if dtype == "float32" else 2)
        sizes = _sizes_by_count(parameters)
    reason, refused = str(Unsupported(list(unsupported))), refusal(config, trust_remote_code=True)
    engine = "" if refused else "transformers"
    if refused and mlx_runs_on_the_gpu(mlx_type_of(config)):
        engine, refused = "mlx", None
    return Profile(
        engine=engine,
        reason=f"{reason} It {refused}" if refused else reason,
        parameters=parameters,
        context=_first_count(text, "max_position_embeddings", "n_positions"),
        sizes=sizes,
        layers=layers,
        hidden=hidden,
        caches=caches,
    )


def _sizes_by_count(parameters: int) -> dict[str, Sizes]:
    sizes = {"none": float_sizes(parameters)}
    for quant, bits in BITS_PER_WEIGHT.items():
        sizes[quant] = packed_sizes(parameters * bits / 8, parameters * bits / 8)
    return sizes


def _first_count(values: dict[str, Any], *keys: str) -> int:
    """The first of these keys' values that is a plausible count, or 0."""
    for key in keys:
        value = values.get(key)
        if type(value) is int and 0 < value < 1 << 31:
            return value
    return 0


def _count_parameters(files: ModelFiles) -> int:
    if files.is_safetensors:
        with suppress(ChatuiError):
            return files.parameters
    return 0
