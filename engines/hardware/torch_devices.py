"""What the back ends that compute with torch or Triton share. torch is imported only when a device is used."""

from typing import Any

from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.hardware.device import Device
from chatui.kernels.ops import KernelFailure, Ops


def start_torch(device: Device, monitor: Monitor) -> None:
    """Check that torch can compute on this GPU."""
    monitor.report(Progress("Starting the GPU"))
    import torch

    try:
        torch.ones(1, device=device.name).add(1).item()
    except (RuntimeError, AssertionError) as error:  # A torch without CUDA asserts.
        raise ChatuiError(f"torch cannot use {device.name}: {summary(error)}.") from error


def configure_torch(device: Device) -> Any:
    """Set torch's thread count, and return the dtype of the device's buffers."""
    import torch

    torch.set_num_threads(device.threads)
    return getattr(torch, device.precision)


def open_torch_ops(device: Device, capacity: int, monitor: Monitor) -> Ops:
    """The Triton kernels if the device has them, or else plain torch."""
    dtype = configure_torch(device)
    if device.kernels == "triton":
        try:
            from chatui.kernels.cuda.ops import TritonOps
        except Exception as error:
            raise KernelFailure(f"Triton did not start: {summary(error)}") from error
        return TritonOps(capacity, device.name, dtype, monitor.notice)
    from chatui.kernels.reference.ops import TorchOps

    return TorchOps(capacity, device.name, dtype)
