"""Loads a folder of safetensors into the mlx engine."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_config, load_model

from chatui.engines.backends.mlx.config import with_older_keys
from chatui.engines.backends.mlx.engine import MlxEngine
from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.prequantized import quantization_method
from chatui.engines.planning.plan import Plan
from chatui.engines.sources.model_files import ModelFiles

GROUP = 64
_BITS = {"int8": 8, "int4": 4}


def load_engine(files: ModelFiles, plan: Plan, monitor: Monitor) -> MlxEngine:
    thread = ThreadPoolExecutor(1, "chatui-mlx")
    try:
        return thread.submit(_load, files, plan, monitor, thread).result()
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            monitor.cancel()
        thread.shutdown()
        raise


def _load(files: ModelFiles, plan: Plan, monitor: Monitor, thread: ThreadPoolExecutor) -> MlxEngine:
    on_gpu = plan.gpu is not None and mx.metal.is_available()
    mx.set_default_device(mx.Device(mx.gpu if on_gpu else mx.cpu))
    if on_gpu:  # Otherwise macOS may page the weights out between two tokens.
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
    module, _ = load_model(files.folder, lazy=True, model_config=with_older_keys(load_config(files.folder)))
    if not plan.bf16:
        module.set_dtype(mx.float32)
    elif _main_dtype(module) == mx.float32:
        module.set_dtype(mx.bfloat16)
    if bits := _BITS.get(plan.quant):
        _quantize(module, bits)
    parameters = _parameters(module)
    for done, parameter in enumerate(parameters):  # One at a time, so that the floats are never all in memory.
        monitor.report(Progress("Loading", done, len(parameters)))
        mx.eval(parameter)
    monitor.report(Progress("Warming up"))
    logits = module(mx.array([[0]]), cache=make_prompt_cache(module))
    mx.eval(logits)
    mx.clear_cache()
    info = EngineInfo(
        engine="mlx",
        device="mps" if on_gpu else "cpu",
        kernels="mlx",
        quant=(quantization_method(files.config) or "none") if plan.quant == "none" else plan.quant,
        bf16=plan.bf16,
        weight_bytes=sum(parameter.nbytes for parameter in parameters),
        context=plan.context,
        vocab_size=logits.shape[-1],
        threads=1,
    )
    return MlxEngine(module, info, thread)


def _parameters(module: Any) -> list[Any]:
    return list(dict(tree_flatten(module.parameters())).values())


def _main_dtype(module: Any) -> Any:
    return max(_parameters(module), key=lambda parameter: parameter.nbytes).dtype


def _quantize(module: Any, bits: int) -> None:
    """MLX's own rounding. A model may keep some layers wider, such as its routers."""
    own_choice = getattr(module, "quant_predicate", None) or (lambda path, layer: True)

    def choice(path: str, layer: Any) -> Any:
        return hasattr(layer, "to_quantized") and layer.weight.shape[-1] % GROUP == 0 and own_choice(path, layer)

    nn.quantize(module, GROUP, bits, class_predicate=choice)
