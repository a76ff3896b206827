"""Which device and kernels run a model on this machine. Choosing imports neither torch nor transformers."""

from chatui.engines.native.devices.choosing import choose_device, cpu_device
from chatui.engines.native.devices.device import Device

__all__ = ["Device", "choose_device", "cpu_device"]
