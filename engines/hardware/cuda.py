"""The NVIDIA cards of this machine, asked of the driver itself: that needs no torch, and takes no memory on them."""

import ctypes
import sys
from dataclasses import dataclass

_IS_WINDOWS = sys.platform == "win32"
DRIVER_LIBRARY = "nvcuda.dll" if _IS_WINDOWS else "libcuda.so.1"
MONITORING_LIBRARY = "nvml.dll" if _IS_WINDOWS else "libnvidia-ml.so.1"
# From CUdevice_attribute in cuda.h.
_MEMORY_KILOHERTZ, _BUS_BITS, _MAJOR, _MINOR = 36, 37, 75, 76


@dataclass(frozen=True)
class Card:
    index: int  # As torch counts: the driver has applied CUDA_VISIBLE_DEVICES.
    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int
    bandwidth: float  # Bytes a second, on paper.

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"


def visible_cards() -> list[Card]:
    driver, count = _load(DRIVER_LIBRARY), ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    monitoring = _load(MONITORING_LIBRARY)
    if monitoring and monitoring.nvmlInit_v2():
        monitoring = None
    try:
        return [_describe(driver, monitoring, index) for index in range(count.value)]
    finally:
        if monitoring:
            monitoring.nvmlShutdown()


def _load(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def _describe(driver: ctypes.CDLL, monitoring: ctypes.CDLL | None, index: int) -> Card:
    handle, total = ctypes.c_int(), ctypes.c_size_t()
    name, bus = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
    driver.cuDeviceGet(ctypes.byref(handle), index)
    driver.cuDeviceGetName(name, len(name), handle)
    driver.cuDeviceGetPCIBusId(bus, len(bus), handle)
    driver.cuDeviceTotalMem_v2(ctypes.byref(total), handle)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, handle)
        return value.value

    free = _free_bytes(monitoring, bus.value) if monitoring else None
    return Card(
        index=index,
        name=name.value.decode(errors="replace"),
        capability=(attribute(_MAJOR), attribute(_MINOR)),
        total_bytes=total.value,
        free_bytes=total.value if free is None else min(free, total.value),  # A MIG slice is less than its card.
        bandwidth=2 * attribute(_MEMORY_KILOHERTZ) * 1e3 * attribute(_BUS_BITS) / 8,
    )


def _free_bytes(monitoring: ctypes.CDLL, bus: bytes) -> int | None:
    """NVML numbers the cards in its own way, so they are matched by their place on the bus."""
    handle, total_free_used = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
    if monitoring.nvmlDeviceGetHandleByPciBusId_v2(bus, ctypes.byref(handle)):
        return None
    return None if monitoring.nvmlDeviceGetMemoryInfo(handle, total_free_used) else int(total_free_used[1])
