"""From a model on disk to a native engine."""

import itertools
from collections.abc import Iterator

from chatui.engines.contract import EngineInfo, ModelSource
from chatui.engines.errors import ChatuiError
from chatui.engines.files import read_json_object
from chatui.engines.monitor import Monitor, Progress
from chatui.engines.native.architecture import Architecture, config_obstacles, read_architecture
from chatui.engines.native.decoder import Decoder, take_inventory
from chatui.engines.native.devices import Device, choose_device
from chatui.engines.native.engine import NativeEngine
from chatui.engines.native.packed_cache import PackedCache, source_key
from chatui.engines.native.parts import Inventory, Workshop
from chatui.engines.native.planning import Plan, make_plan, weight_bytes
from chatui.engines.native.weights import FolderWeights, Overlay, Weights
from chatui.engines.options import LoadOptions
from chatui.engines.sources.folder import weight_files
from chatui.kernels.layouts import Affine, Dense, Matrix
from chatui.kernels.rounding import round_to_int8

# Raise these when a change to the quantizers, or to the kernels' results, outdates what users have cached.
QUANTIZER_VERSION = 1
STATE_VERSION = 1


def obstacles(source: ModelSource) -> list[str]:
    """Every reason why the native engine cannot run this model exactly."""
    found = config_obstacles(read_json_object(source.path / "config.json"))
    if any(path.suffix != ".safetensors" for path in weight_files(source.path)):
        found.append("the weights are not in safetensors files")
    return found


def open_engine(source: ModelSource, options: LoadOptions, monitor: Monitor) -> NativeEngine:
    config = source.path / "config.json"
    model = read_architecture(read_json_object(config), config)
    stored = FolderWeights(source.path)
    if model.layers > len(stored.tensors):
        raise ChatuiError(f"{config} names {model.layers} layers, more than the weights hold. Restore the file.")
    inventory = take_inventory(model)
    stored.check({**inventory.matrices, **inventory.constants})
    device = choose_device(options, monitor)
    plan = make_plan(model, inventory, device, options, monitor)
    key = source_key(stored.files, model, plan.quant, QUANTIZER_VERSION)
    try:
        packed: dict[str, Matrix] = {}
        if plan.quant != "none":
            packed = PackedCache(options.cache_dir).fetch(
                key,
                {"model": source.name, "quant": plan.quant},
                weight_bytes(inventory, plan.quant, device.sixteen_bits),
                lambda: _quantize(source, model, inventory, stored, plan.quant, options, monitor),
                monitor,
            )
        return build_engine(model, Overlay(stored, packed, device.sixteen_bits), device, plan, key, monitor)
    except MemoryError as error:
        raise ChatuiError(
            f"There is not enough memory for {source.name} at --quant {plan.quant} with {plan.context:,} tokens of "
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


def _quantize(
    source: ModelSource,
    model: Architecture,
    inventory: Inventory,
    weights: Weights,
    quant: str,
    options: LoadOptions,
    monitor: Monitor,
) -> Iterator[tuple[str, Affine]]:
    remaining = dict(inventory.matrices)
    if quant == "int4":
        from chatui.engines.native.calibration import calibrate, calibration_tokens

        for name, fitted in calibrate(model, weights, calibration_tokens(source, options), options, monitor):
            del remaining[name]
            yield name, fitted
    for done, (name, shape) in enumerate(remaining.items()):
        monitor.report(Progress("Quantizing to int8 (first load only)", done, len(remaining)))
        matrix = weights.matrix(name, *shape)
        if isinstance(matrix, Dense):
            yield name, round_to_int8(matrix)
