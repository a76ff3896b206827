"""Which device and kernels run a model on this machine. Choosing imports neither torch nor transformers."""

from chatui.engines.hardware.device import Device
from chatui.engines.hardware.registry import choose_device, cpu_device

__all__ = ["Device", "choose_device", "cpu_device"]
