"""Brings a checkpoint's matrices to the precision that a load or `chatui quantize` asks for."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.lazy_tensor import Shape, pack_in_pieces
from chatui.engines.formats.rounding import round_to_int8
from chatui.engines.hardware import Device
from chatui.engines.hardware.cores_and_memory import compute_threads
from chatui.engines.models.checkpoints import Checkpoint
from chatui.engines.models.weights import Expanded
from chatui.engines.quantization.bit_widths import INT8, Width, bit_widths
from chatui.engines.sources.model_files import ModelFiles
from chatui.kernels.layouts import Affine, Dense, Floats, Matrix, Table


def packed_matrices(
    files: ModelFiles,
    checkpoint: Checkpoint,
    quant: str,
    options: LoadOptions,
    monitor: Monitor,
    can_mix: bool = True,
    gpu: Device | None = None,
) -> Iterator[tuple[str, Affine | Table]]:
    """The matrices that are not dense at this precision, one at a time."""
    tensor_info, floats = checkpoint.tensor_info, Expanded(checkpoint)
    if quant == tensor_info.stored_quant:
        for done, name in enumerate(tensor_info.packed_bytes):
            monitor.report(Progress("Repacking (first load only)", done, len(tensor_info.packed_bytes)))
            if not isinstance(stored := checkpoint.entries[name].read(), Dense):
                yield name, stored
        return
    widths = bit_widths(checkpoint.arch, tensor_info.matrices, quant, can_mix)
    if narrow := {name: width for name, width in widths.items() if width != INT8}:
        yield from _calibrated(files, checkpoint, narrow, options, monitor, gpu)
    remaining = {name: tensor_info.matrices[name] for name in widths if name not in narrow}
    for done, (name, shape) in enumerate(remaining.items()):
        monitor.report(Progress("Quantizing to int8 (first load only)", done, len(remaining)))
        yield name, _as_int8(shape, checkpoint.entries[name].read_rows or floats.matrix(name, *shape).take_rows)


def _calibrated(
    files: ModelFiles,
    checkpoint: Checkpoint,
    widths: Mapping[str, Width],
    options: LoadOptions,
    monitor: Monitor,
    gpu: Device | None,
) -> Iterator[tuple[str, Affine]]:
    # A cached load does without these.
    from chatui.engines.quantization.calibration import calibration_device, calibration_tokens, run_layers
    from chatui.engines.quantization.gptq import STAGE, Gptq, Hessian, uncalibrated

    arch, shapes, floats = checkpoint.arch, checkpoint.tensor_info.matrices, Expanded(checkpoint)
    gptq, remaining = Gptq(compute_threads(options.threads), monitor), dict(widths)
    fitted: dict[str, Affine] = {}

    def fit(name: str, hessian: Hessian) -> Affine:
        monitor.report(Progress(STAGE, len(widths) - len(remaining), len(widths)))
        return gptq.fit(floats.matrix(name, *shapes[name]), hessian, *remaining.pop(name))

    def observe(names: Sequence[str], inputs: Floats) -> Iterator[Matrix]:
        if wanted := [name for name in names if name in remaining]:
            hessian = gptq.hessian_of(inputs)
            fitted.update((name, fit(name, hessian)) for name in wanted)
        return (fitted.get(name) or floats.matrix(name, *shapes[name]) for name in names)

    device = calibration_device(shapes, gpu, options.threads)
    for _ in run_layers(arch, checkpoint, calibration_tokens(files), observe, device, monitor):
        yield from fitted.items()
        fitted.clear()
    for name in list(remaining):  # Lookup tables, and the MTP head.
        yield name, fit(name, uncalibrated(shapes[name][1]))


def _as_int8(shape: Shape, read_rows: Callable[[slice], Dense]) -> Affine | Table:
    return pack_in_pieces(shape, lambda rows: round_to_int8(read_rows(rows)))
