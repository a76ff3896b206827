"""From `--device` to a `Device`."""

import importlib.util
import os
import re
from pathlib import Path

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware import apple, cuda
from chatui.engines.hardware.cores_and_memory import available_memory, compute_threads
from chatui.engines.hardware.device import Device
from chatui.kernels.cpu import instruction_sets

CONTEXT_BYTES = 600_000_000  # What the driver takes on a card for each process that uses it.
_GET_CUDA_TORCH = "Install a CUDA build of torch (see pytorch.org)"


def choose_device(options: LoadOptions, monitor: Monitor, stored_quant: str | None = None) -> Device:
    """`stored_quant` is how the checkpoint is quantized, if it is."""
    asked = options.device
    if asked == "cpu" or (asked == "auto" and options.gpu_layers == 0):
        return cpu_device(options, monitor)
    if asked == "auto" and apple.has_gpu():
        is_faster = apple.prefers_gpu(stored_quant if options.quant == "auto" else None, options, monitor)
        return _apple_device(options) if is_faster else cpu_device(options, monitor)
    if asked == "mps" and apple.has_gpu():
        return _apple_device(options)
    found = cuda.visible_cards()
    candidates = [card for card in found if asked in ("auto", "cuda") or _index(asked) == card.index]
    if candidates and torch_has_cuda():
        return card_device(max(candidates, key=lambda card: card.free_bytes), options, monitor)
    if candidates:
        fault = f"This machine has a CUDA card ({candidates[0].name}), but its torch was built without CUDA"
        if asked != "auto":
            raise ChatuiError(f"{fault}. {_GET_CUDA_TORCH}, or use --device cpu.")
        monitor.notice(f"{fault}, so the CPU runs the model. {_GET_CUDA_TORCH}.")
    elif asked != "auto":
        raise _absent(asked, found)
    return cpu_device(options, monitor)


def cpu_device(options: LoadOptions, monitor: Monitor) -> Device:
    kernels = _cpu_kernels(monitor)
    return Device(
        name="cpu",
        kernels=kernels,
        threads=compute_threads(options.threads),
        # Few CPUs multiply bfloat16 quickly; our kernels only store it.
        sixteen_bits=kernels != "torch" if options.bf16 is None else options.bf16,
        free_bytes=available_memory(),
        has_bfloat16=kernels != "triton",  # The interpreter has none.
    )


def card_device(card: cuda.Card, options: LoadOptions, monitor: Monitor) -> Device:
    kernels = "torch" if os.environ.get("CHATUI_KERNELS") == "torch" else "triton"
    if kernels == "triton" and not importlib.util.find_spec("triton"):
        kernels = "torch"
        monitor.notice(
            "Triton is not installed, so the card runs torch's operations, which are slower. "
            "A quantized model may be faster with --device cpu."
        )
    return Device(
        name=card.device,
        kernels=kernels,
        threads=compute_threads(options.threads),
        sixteen_bits=options.bf16 is not False,
        free_bytes=max(0, card.free_bytes - CONTEXT_BYTES),
        has_bfloat16=card.capability >= (8, 0),
    )


def torch_has_cuda() -> bool:
    """Read from its files, since importing it takes seconds. If they do not tell, it is worth a try."""
    spec = importlib.util.find_spec("torch")
    try:
        version = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    except OSError:
        return True
    return not re.search(r"^cuda\b.*=\s*None", version, re.MULTILINE)


def _apple_device(options: LoadOptions) -> Device:
    threads, sixteen_bits = compute_threads(options.threads), options.bf16 is not False
    return Device(
        name="mps", kernels="torch", threads=threads, sixteen_bits=sixteen_bits, free_bytes=apple.free_bytes()
    )


def _index(name: str) -> int | None:
    return int(name.removeprefix("cuda:")) if name.startswith("cuda:") else None


def _absent(asked: str, found: list[cuda.Card]) -> ChatuiError:
    present = ["cpu", *["mps"] * apple.has_gpu(), *(card.device for card in found)]
    cause = f"it has {len(found)} CUDA card{'s' * (len(found) > 1)}" if found else "no NVIDIA driver reports a card"
    if asked == "mps":
        cause = "it is not a Mac with Apple silicon"
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cause += f" with CUDA_VISIBLE_DEVICES={visible!r}"
    return ChatuiError(
        f"There is no device {asked} on this machine: {cause}. Use --device with one of: {', '.join(present)}."
    )


def _cpu_kernels(monitor: Monitor) -> str:
    choices = (*instruction_sets(), "torch", *["triton"] * (os.environ.get("TRITON_INTERPRET") == "1"))
    if asked := os.environ.get("CHATUI_KERNELS"):
        if asked not in choices:
            raise ChatuiError(f"CHATUI_KERNELS is {asked!r}, but this machine runs only {', '.join(choices)}.")
        return asked
    if choices[0] == "torch":
        monitor.notice(
            "chatui was installed without its C kernels, so it runs on torch, several times slower. "
            "Install a C compiler (gcc or clang), then install chatui again."
        )
    elif choices[0] == "portable":
        monitor.notice("This CPU has neither AVX2 nor NEON dot products, so the slower portable kernels run.")
    return choices[0]
