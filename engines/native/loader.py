"""From a model on disk to a native engine."""

import itertools

from chatui.engines.contract import EngineInfo, ModelSource
from chatui.engines.errors import ChatuiError
from chatui.engines.monitor import Monitor, Progress
from chatui.engines.native.architecture import Architecture, Unsupported
from chatui.engines.native.checkpoints import open_checkpoint
from chatui.engines.native.decoder import Decoder, take_inventory
from chatui.engines.native.devices import Device, choose_device
from chatui.engines.native.engine import NativeEngine
from chatui.engines.native.packed_cache import PackedCache, source_key
from chatui.engines.native.packing import packed_matrices
from chatui.engines.native.parts import Workshop
from chatui.engines.native.planning import Plan, make_plan, weight_bytes
from chatui.engines.native.weights import Expanded, Overlay, Weights
from chatui.engines.options import LoadOptions
from chatui.kernels.layouts import Matrix

# Raise these when a change to the quantizers, or to the kernels' results, outdates what users have cached.
QUANTIZER_VERSION = 1
STATE_VERSION = 1


def obstacles(source: ModelSource) -> list[str]:
    """Every reason why the native engine cannot run this model exactly."""
    try:
        open_checkpoint(source.path)
    except Unsupported as error:
        return error.obstacles
    return []


def open_engine(source: ModelSource, options: LoadOptions, monitor: Monitor) -> NativeEngine:
    checkpoint = open_checkpoint(source.path)
    model, inventory = checkpoint.model, checkpoint.inventory
    device = choose_device(options, monitor)
    plan = make_plan(model, inventory, device, options, monitor)
    for notice in checkpoint.notices if plan.quant == inventory.stored_quant else ():
        monitor.notice(notice)
    key = source_key(checkpoint.files, model, plan.quant, QUANTIZER_VERSION)
    try:
        packed: dict[str, Matrix] = {}
        if plan.quant != "none":
            packed = PackedCache(options.cache_dir).fetch(
                key,
                {"model": source.name, "quant": plan.quant},
                weight_bytes(inventory, plan.quant, device.sixteen_bits),
                lambda: packed_matrices(source, checkpoint, plan.quant, options, monitor),
                monitor,
            )
        weights = Overlay(Expanded(checkpoint), packed, device.sixteen_bits)
        return build_engine(model, weights, device, plan, key, monitor)
    except MemoryError as error:
        raise ChatuiError(
            f"There is not enough memory for {source.name} as {plan.quant} with {plan.context:,} tokens of "
            "context. Try a smaller --context, --quant int4 or a smaller model."
        ) from error


def build_engine(
    model: Architecture, weights: Weights, device: Device, plan: Plan, key: str, monitor: Monitor
) -> NativeEngine:
    """`key` names the weights."""
    placed, total = itertools.count(1), len(take_inventory(model).matrices)
    ops = device.open(plan.chunk_tokens)
    workshop = Workshop(ops, weights, plan.context, lambda: monitor.report(Progress("Loading", next(placed), total)))
    try:
        decoder = Decoder(workshop, model)
    except BaseException:
        ops.close()
        raise
    info = EngineInfo(
        engine="native",
        device=ops.device,
        kernels=ops.name,
        quant=plan.quant,
        bf16=device.sixteen_bits,
        weight_bytes=workshop.weight_bytes,
        context=plan.context,
        vocab_size=model.vocabulary,
        threads=device.threads,
    )
    return NativeEngine(decoder, workshop, info, f"{STATE_VERSION}-{key}-{ops.name}-{device.sixteen_bits}")
