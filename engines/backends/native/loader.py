"""From a model on disk to a native engine."""

from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.backends.native.starting import start_engine
from chatui.engines.core.contract import ModelSource
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.models.architecture import Unsupported
from chatui.engines.models.checkpoints import open_checkpoint
from chatui.engines.models.weights import Expanded, Overlay, Weights
from chatui.engines.planning.planner import weight_bytes
from chatui.engines.quantization.packed_cache import PackedCache, source_key
from chatui.engines.quantization.packing import packed_matrices
from chatui.kernels.layouts import Matrix

# Raise this when a change to the quantizers outdates what users have cached.
QUANTIZER_VERSION = 1


def obstacles(source: ModelSource) -> list[str]:
    """Every reason why the native engine cannot run this model exactly."""
    try:
        open_checkpoint(source.path, source.adapter)
    except Unsupported as error:
        return error.obstacles
    return []


def open_engine(source: ModelSource, options: LoadOptions, monitor: Monitor) -> NativeEngine:
    checkpoint = open_checkpoint(source.path, source.adapter)
    model, inventory = checkpoint.model, checkpoint.inventory

    def read_weights(quant: str, sixteen_bits: bool) -> tuple[Weights, str]:
        for notice in checkpoint.notices if quant == inventory.stored_quant else ():
            monitor.notice(notice)
        key = source_key(checkpoint.files, model, quant, QUANTIZER_VERSION)
        packed: dict[str, Matrix] = {}
        if quant != "none":
            packed = PackedCache(options.cache_dir).fetch(
                key,
                {"model": source.name, "quant": quant},
                weight_bytes(inventory, quant, sixteen_bits),
                lambda: packed_matrices(source, checkpoint, quant, options, monitor),
                monitor,
            )
        return Overlay(Expanded(checkpoint), packed, sixteen_bits), key

    return start_engine(source.name, model, inventory, read_weights, options, monitor)
