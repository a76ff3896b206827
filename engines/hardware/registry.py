"""The list of device back ends, and the choice of a device for `--device`."""

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware.apple import MPS
from chatui.engines.hardware.cpu import CPU, cpu_device
from chatui.engines.hardware.cuda import CUDA
from chatui.engines.hardware.device import Backend, Device

# `--device auto` takes the first that finds a device.
GPU_BACKENDS: list[Backend] = [MPS, CUDA]


def backend_of(device_name: str) -> Backend:
    """For a name such as `cuda:0`, or an engine's `cuda:0+cpu`."""
    return next((backend for backend in GPU_BACKENDS if device_name.startswith(backend.name)), CPU)


def device_names() -> list[str]:
    return [name for backend in (CPU, *GPU_BACKENDS) for name in backend.device_names()]


def find_gpu(options: LoadOptions, monitor: Monitor) -> Device | None:
    """None if the CPU is to run the model. Raises `ChatuiError` if the options name a GPU that is not there."""
    if options.device == "cpu":
        return None
    if options.device != "auto":
        return _named_gpu(options, monitor)
    if options.gpu_layers == 0:
        return None
    for backend in GPU_BACKENDS:
        if device := backend.find(options, monitor):
            return device
    return None


def choose_device(options: LoadOptions, monitor: Monitor) -> Device:
    """For work other than loading a model. A load asks the planner, which also weighs the model's size and format."""
    return find_gpu(options, monitor) or cpu_device(options, monitor)


def _named_gpu(options: LoadOptions, monitor: Monitor) -> Device:
    backend = backend_of(options.device)
    if device := backend.find(options, monitor):
        return device
    raise ChatuiError(
        f"There is no device {options.device} on this machine: {backend.why_absent()}. "
        f"Use --device with one of: {', '.join(device_names())}."
    )
