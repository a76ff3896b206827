"""A device that can run a model, and the protocol of the back end behind it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from chatui.engines.core.contract import Wanted
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.kernels.cpu import instruction_sets
from chatui.kernels.ops import Ops

# The number of tokens in a step, and which of their logits are computed.
WarmUpStep = tuple[int, Wanted]


class Backend(Protocol):
    """One kind of device. To add one, write a class like this and list it in `registry.py`."""

    name: str
    """What `--device` calls it. The names of its devices start with this."""
    has_own_memory: bool
    """If so, a model that is too large for it can be split with the CPU."""

    def device_names(self) -> list[str]:
        """The devices that are present and usable."""

    def why_absent(self) -> str:
        """For the error when `--device` names a device that is not there."""

    def find(self, options: LoadOptions, monitor: Monitor) -> Device | None:
        """The device that the options ask for, with its free memory. It must not import torch."""

    def start(self, device: Device, monitor: Monitor) -> Device:
        """Initialize the device and measure its free memory again. Raises `ChatuiError` if it cannot compute."""

    def open(self, device: Device, capacity: int, monitor: Monitor) -> Ops:
        """Operations for steps of up to `capacity` tokens."""

    def release(self) -> None:
        """Give freed memory back to the system."""

    def chunk_tokens(self, kernels: str, parameters: int) -> int:
        """The length of a prefill chunk, for a model of this size."""

    def warm_up_steps(self, kernels: str, chunk_tokens: int, draft_tokens: int) -> list[WarmUpStep]:
        """The steps to run at load, so that no reply waits for a compiler or an allocation."""

    def has_kernel_for(self, quant: str) -> bool:
        """Whether it multiplies weights of this quantization without unpacking them to floats."""

    def bits_held(self, quant: str) -> tuple[float, float] | None:
        """For a weight of the layers and for one of the head, if it does not keep the packed layouts as they are."""


@dataclass(frozen=True, kw_only=True)
class Device:
    backend: Backend
    name: str
    kernels: str
    """An instruction set of the C kernels, "triton" or "torch"."""
    threads: int
    bf16: bool
    free_bytes: int
    has_bfloat16: bool = True
    other_free_bytes: int = 0
    """On the back end's other devices that the options allow. transformers can spread a model over them."""
    bandwidth: float = 0.0
    """Bytes per second, or 0 if unknown."""
    beats_cpu: Mapping[str, bool] | None = None
    """For each kind of model that was timed, whether it is faster than the C kernels. None if it always is."""
    identity: str = ""
    """Its model and its driver."""
    runners_up: tuple[Device, ...] = ()
    """To take in turn if it does not start."""

    @property
    def runs_c_kernels(self) -> bool:
        return self.kernels in instruction_sets()

    @property
    def precision(self) -> str:
        """The dtype of torch's and Triton's buffers."""
        if not self.bf16:
            return "float32"
        return "bfloat16" if self.has_bfloat16 else "float16"

    def start(self, monitor: Monitor) -> Device:
        return self.backend.start(self, monitor)

    def open(self, capacity: int, monitor: Monitor | None = None) -> Ops:
        return self.backend.open(self, capacity, monitor or Monitor())
