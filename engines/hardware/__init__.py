"""The device back ends (CPU, CUDA, MPS), and the choice between them. Choosing does not import torch."""

from chatui.engines.hardware.cpu import cpu_device
from chatui.engines.hardware.device import Device
from chatui.engines.hardware.registry import choose_device

__all__ = ["Device", "choose_device", "cpu_device"]
