"""When MLX or llama.cpp runs a model in place of chatui's own engines. Neither is imported to find out."""

import ast
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from chatui.engines.core.options import LoadOptions
from chatui.engines.formats.prequantized import quantization_method
from chatui.engines.hardware import apple
from chatui.engines.planning.machine import Machine

OUTSIDE_ENGINES = ("mlx", "llama.cpp")
MLX_METHODS = ("mlx", "mxfp4")
_NO_WINDOW_IN_MLX = ("gemma2", "mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


def outside_engine(is_gguf: bool, mlx_type: str, machine: Machine, options: LoadOptions) -> str | None:
    """The one that was asked for, or else one that has a GPU for the model where we have none as good."""
    if options.engine != "auto":
        return options.engine if options.engine in OUTSIDE_ENGINES else None
    needs_native = options.draft not in (None, "none") or options.kv_cache == "int8" or (options.parallel or 1) > 1
    if options.device != "auto" or options.gpu_layers == 0 or needs_native:
        return None
    if is_gguf:
        has_cuda = machine.gpu is not None and machine.gpu.backend.name == "cuda"
        return "llama.cpp" if not has_cuda and machine.llama_cpp_gpu else None
    return "mlx" if mlx_runs_on_the_gpu(mlx_type) else None


def mlx_type_of(config: Mapping[str, Any]) -> str:
    """Of a folder of safetensors. Empty if mlx-lm would not read its weights, or would run its code."""
    is_readable = quantization_method(config) in (None, *MLX_METHODS) and "model_file" not in config
    return str(config.get("model_type")) if is_readable and not ignored_by_mlx(config) else ""


def ignored_by_mlx(config: Mapping[str, Any]) -> str:
    """A setting that mlx-lm would pass over in silence, and so compute another model. Empty if none is known."""
    window, context = config.get("sliding_window"), config.get("max_position_embeddings")
    has_window = isinstance(window, int) and not (isinstance(context, int) and window >= context)
    if has_window and config.get("use_sliding_window", True) and config.get("model_type") in _NO_WINDOW_IN_MLX:
        return "sliding_window"
    if config.get("model_type") == "gemma3_text" and config.get("final_logit_softcapping"):
        return "final_logit_softcapping"
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if isinstance(rope, dict) and rope.get("attention_factor"):
        return "attention_factor"
    return "rope_interleave" if config.get("rope_interleave") is False else ""


def mlx_runs_on_the_gpu(model_type: str) -> bool:
    return apple.has_gpu() and model_type in mlx_model_types()


@cache
def mlx_model_types() -> frozenset[str]:
    """Empty if MLX is not installed."""
    package = find_spec("mlx_lm")
    if not (package and package.origin and find_spec("mlx")):
        return frozenset()
    folder = Path(package.origin).parent
    types = {path.stem for path in (folder / "models").glob("*.py")}
    for statement in ast.parse((folder / "utils.py").read_bytes()).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "MODEL_REMAPPING":
            types |= set(ast.literal_eval(statement.value))
    return frozenset(types)
