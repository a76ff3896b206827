"""One matrix-vector product on a CUDA GPU in each layout, beside torch's in bfloat16.

Run it with `python -P -m chatui.engines.bench.matvec [SIZE [DEVICE]]`.
"""

import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from chatui.engines.bench.random_weights import LAYOUTS, random_matrix
from chatui.kernels.cuda.launch import Action
from chatui.kernels.cuda.matrices import place_matrix
from chatui.kernels.cuda.matvec import matvec

PEER = "torch"
ROUNDS = 50
FLUSH_BYTES = 512 << 20  # Several times any GPU's L2 cache, and long enough to read for the host to get ahead.


@dataclass(frozen=True)
class Product:
    name: str
    weight_bytes: int
    run: Action


def products(size: int, device: str, dtype: torch.dtype, sm_count: int) -> Iterator[Product]:
    x = torch.randn((1, size), device=device).to(dtype)
    out = torch.empty_like(x)
    for layout in LAYOUTS:
        matrix = random_matrix(layout, size, size)
        placed = place_matrix(matrix, device, dtype)
        if layout == "dense":
            yield Product(PEER, matrix.nbytes, partial(torch.mm, x, placed.parts[0].T, out=out))
        yield Product(layout, matrix.nbytes, matvec(x, [(out, placed)], sm_count))


def gpu_timer() -> Callable[[Action], float]:
    """Seconds on the GPU. The flush reads: one that wrote would leave lines for the product to write back."""
    flush = torch.zeros(FLUSH_BYTES // 4, device="cuda")

    def seconds(action: Action) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.sum()
        start.record()
        action()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return seconds


def compare(rivals: list[Product], seconds: Callable[[Action], float], rounds: int = ROUNDS) -> Iterator[str]:
    """They take turns, so that a change of the GPU's clock falls on all alike."""
    for product in rivals:
        product.run()
    samples = [[seconds(product.run) for product in rivals] for _ in range(rounds)]
    medians = {
        product.name: statistics.median(times)
        for product, times in zip(rivals, zip(*samples, strict=True), strict=True)
    }
    for product in rivals:
        time = medians[product.name]
        rate = product.weight_bytes / time
        yield f"{product.name:<8} {time * 1e6:8.1f} µs {rate / 1e9:7.0f} GB/s {medians[PEER] / time:6.2f}×"


def main(arguments: list[str]) -> None:
    size_text = arguments[0] if arguments else "8192"
    device = arguments[1] if len(arguments) > 1 else "cuda:0"
    if len(arguments) > 2 or not size_text.isdecimal() or int(size_text) == 0:
        sys.exit("Give the matrix's size, such as 8192, and then a GPU, such as cuda:0; or nothing.")
    if device not in [f"cuda:{index}" for index in range(torch.cuda.device_count())]:
        sys.exit(f"This benchmark needs a CUDA GPU, and torch sees no {device}. Run chatui doctor.")
    size = int(size_text)
    torch.cuda.set_device(device)
    gpu = torch.cuda.get_device_properties(device)
    print(f"{size}×{size} on {gpu.name}, L2 flushed, median of {ROUNDS}")
    rivals = list(products(size, device, torch.bfloat16, gpu.multi_processor_count))
    print(*compare(rivals, gpu_timer()), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
