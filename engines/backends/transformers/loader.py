"""From a model on disk to the transformers engine."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from chatui.engines.backends.transformers.engine import HostedEngine
from chatui.engines.backends.transformers.forward import Forward
from chatui.engines.backends.transformers.module_loader import STAGE, ModuleLoader
from chatui.engines.backends.transformers.placement import Placement, choose_context, choose_placement
from chatui.engines.backends.transformers.prequantized import check_method, stored_method
from chatui.engines.core.contract import Engine, EngineInfo, ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.state_dict import read_tensors, trained_tensors
from chatui.engines.sources.adapters import adapter_files
from chatui.engines.sources.folder import weight_files


def open_engine(source: ModelSource, options: LoadOptions, monitor: Monitor) -> Engine:
    """`source.path` is a folder, or a file of weights beside a config."""
    monitor.report(Progress(STAGE))
    folder = source.path if source.path.is_dir() else source.path.parent
    files = weight_files(folder) if source.path.is_dir() else [source.path]
    method = _check_config(source.name, folder, options)
    if method:
        if options.quant != "auto":
            monitor.notice(f"This model is already quantized ({method}), so --quant {options.quant} does not apply.")
        options = replace(options, quant="none")
    tensors = trained_tensors(
        files, source.adapter
    )  # Also finds a damaged file, whose name transformers would not tell.
    placement = choose_placement(options, sum(math.prod(t.shape) for t in tensors.values()), monitor, can_spread=True)
    if method and placement.home.is_card and ":" not in options.device:
        placement = replace(placement, spreads=True)  # Its size in memory is known only to its own library.
    loader = ModuleLoader(source.name, folder, placement, options.trust_remote_code, monitor)
    is_plain = files[0].suffix == ".safetensors" and not source.adapter and tensors.keys() == read_tensors(files).keys()
    module = (
        loader.from_folder() if method or (is_plain and placement.quant == "none") else loader.from_tensors(tensors)
    )
    config = module.config.get_text_config()
    context = choose_context(options.context, getattr(config, "max_position_embeddings", None), monitor)
    forward = Forward(module)
    if placement.quant != "none":
        from chatui.engines.backends.transformers.packed_layers import Packing

        origins = [*files, *(adapter_files(source.adapter) if source.adapter else ())]
        packing = Packing(source, options, placement, monitor, origins, None, config.vocab_size, context)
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
        threads=placement.home.threads,
    )
    monitor.check()
    engine = HostedEngine(forward, info)
    forward.notice_bypassed_layers(monitor)
    if options.compile:
        forward.compile(engine, monitor, steps_only=True)
    return engine


def _check_config(name: str, folder: Path, options: LoadOptions) -> str | None:
    """Refuses what cannot run here, and answers with the method that the weights are quantized by."""
    config = read_json_object(folder / "config.json")
    if method := stored_method(config):
        check_method(method, name)
    kind = str(config.get("model_type"))
    if kind in transformers.CONFIG_MAPPING or ("auto_map" in config and options.trust_remote_code):
        return method
    if "auto_map" in config:
        raise ChatuiError(f"{name} needs its own Python code to run. If you trust it, use --trust-remote-code.")
    raise ChatuiError(
        f"transformers {transformers.__version__} does not know the model type {kind!r} of {name}. "
        "Check its config.json, upgrade transformers, or name the model's code with --code."
    )


def _run(module: Any, device: str, rows: list[list[int]]) -> None:
    module(torch.tensor(rows, device=device), use_cache=False)


def _devices_used(module: Any, placement: Placement, monitor: Monitor) -> str:
    places = set(getattr(module, "hf_device_map", {}).values()) if placement.spreads else set()
    if places & {"cpu", "disk"}:
        monitor.notice("The model does not fit on the cards, so some layers wait in the host's memory, which is slow.")
    cards = [f"cuda:{index}" for index in sorted(place for place in places if isinstance(place, int))]
    return ",".join(cards) or (str(module.device) if placement.spreads and not places else placement.device)
