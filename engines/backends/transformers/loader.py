"""Loads a model into the transformers engine."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from chatui.engines.backends.transformers.engine import TransformersEngine
from chatui.engines.backends.transformers.forward import Forward
from chatui.engines.backends.transformers.module_loader import STAGE, ModuleLoader
from chatui.engines.backends.transformers.placement import Placement, limit_context, place
from chatui.engines.core.contract import Engine, EngineInfo
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.prequantized import quantization_method
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.transformers_support import auto_class, refusal
from chatui.engines.sources.model_files import ModelFiles


def load_engine(files: ModelFiles, plan: Plan, options: LoadOptions, monitor: Monitor) -> Engine:
    """`files` is a folder, or a file of weights beside a config."""
    monitor.report(Progress(STAGE))
    if refused := refusal(files.config, options.trust_remote_code):
        raise ChatuiError(f"{files.name} {refused}")
    method, kind = quantization_method(files.config), auto_class(files.config, options.trust_remote_code)
    tensors = files.tensors  # Also finds a damaged file, whose name transformers would not tell.
    placement = place(plan, files.parameters, options, monitor)
    if method:
        if options.quant != "auto":
            monitor.notice(f"This model is already quantized ({method}), so --quant {options.quant} does not apply.")
        # Only its own library knows its size in memory, so accelerate may use every GPU.
        spreads = placement.compute_device.backend.has_own_memory and ":" not in options.device
        placement = replace(placement, quant="none", spreads=spreads)
    factory = getattr(transformers, str(kind))
    loader = ModuleLoader(files.name, files.folder, factory, placement, options.trust_remote_code, monitor)
    is_plain = files.is_safetensors and not files.adapter and tensors.keys() == files.stored_tensors.keys()
    module = (
        loader.from_folder() if method or (is_plain and placement.quant == "none") else loader.from_tensors(tensors)
    )
    config = module.config.get_text_config()
    context = limit_context(plan.context, getattr(config, "max_position_embeddings", None), options, monitor)
    forward = Forward(module)
    if placement.quant != "none":
        from chatui.engines.backends.transformers.packed_layers import Packing

        packing = Packing(files, options, placement, monitor, files.weight_sources, None, config.vocab_size, context)
        packing.apply(forward, loader.readers, partial(loader.settle, module), partial(_run, module, placement.device))
    info = EngineInfo(
        engine="transformers",
        device=_devices_used(module, placement, monitor),
        kernels=forward.kernels,
        quant=method or placement.quant,
        bf16=placement.bf16,
        weight_bytes=forward.weight_bytes,
        context=context,
        vocab_size=config.vocab_size,
        threads=placement.compute_device.threads,
    )
    monitor.check()
    engine = TransformersEngine(forward, info)
    forward.notice_bypassed_layers(monitor)
    if options.compile:
        forward.compile(engine, monitor, steps_only=True)
    return engine


def _run(module: Any, device: str, rows: list[list[int]]) -> None:
    module(torch.tensor(rows, device=device), use_cache=False)


def _devices_used(module: Any, placement: Placement, monitor: Monitor) -> str:
    places = set(getattr(module, "hf_device_map", {}).values()) if placement.spreads else set()
    if places & {"cpu", "disk"}:
        monitor.notice("The model does not fit on the GPUs, so some layers are offloaded to RAM, which is slow.")
    if gpus := sorted(where for where in places if isinstance(where, int)):
        return ",".join(f"cuda:{index}" for index in gpus)
    return str(module.device) if placement.spreads and not places else placement.device
