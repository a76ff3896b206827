"""Brings a checkpoint's matrices to the precision that a load or `chatui quantize` asks for."""

from collections.abc import Callable, Iterator

from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.lazy_tensor import Shape, pack_in_pieces
from chatui.engines.formats.rounding import round_to_int8
from chatui.engines.models.checkpoints import Checkpoint
from chatui.engines.models.weights import Expanded
from chatui.engines.sources.model_files import ModelFiles
from chatui.kernels.layouts import Affine, Dense, Table

BITS_PER_WEIGHT = {"int8": 8.5, "int4": 4.5}
# MoE routers and gates, and DeltaNet's gates, are small and sensitive, so they stay floats.
_SENSITIVE = (".mlp.gate.weight", ".shared_expert_gate.weight", ".in_proj_a.weight", ".in_proj_b.weight")


def precision_of(name: str, quant: str) -> str:
    """Of one matrix, in a model that chatui quantizes. The embedding and the head never go below int8."""
    if quant == "none" or name.endswith(_SENSITIVE):
        return "none"
    return quant if ".layers." in name else "int8"


def packed_matrices(
    files: ModelFiles, checkpoint: Checkpoint, quant: str, options: LoadOptions, monitor: Monitor
) -> Iterator[tuple[str, Affine | Table]]:
    """The matrices that are not dense at this precision, one at a time."""
    tensor_info, floats = checkpoint.tensor_info, Expanded(checkpoint)
    if quant == tensor_info.stored_quant:
        for done, name in enumerate(tensor_info.packed_bytes):
            monitor.report(Progress("Repacking (first load only)", done, len(tensor_info.packed_bytes)))
            if not isinstance(stored := checkpoint.entries[name].read(), Dense):
                yield name, stored
        return
    remaining = {name: shape for name, shape in tensor_info.matrices.items() if precision_of(name, quant) != "none"}
    if quant == "int4":
        from chatui.engines.quantization.calibration import calibrate, calibration_tokens

        for name, fitted in calibrate(checkpoint.arch, floats, calibration_tokens(files), options, monitor):
            if precision_of(name, quant) == "int4":
                del remaining[name]
                yield name, fitted
    for done, (name, shape) in enumerate(remaining.items()):
        monitor.report(Progress("Quantizing to int8 (first load only)", done, len(remaining)))
        yield name, _as_int8(shape, checkpoint.entries[name].read_rows or floats.matrix(name, *shape).take_rows)


def _as_int8(shape: Shape, read_rows: Callable[[slice], Dense]) -> Affine | Table:
    return pack_in_pieces(shape, lambda rows: round_to_int8(read_rows(rows)))
