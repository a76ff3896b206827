"""The devices, memory, libraries and folders of this machine. Nothing here imports torch."""

import os
import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

from chatui.engines.core.paths import cache_folder, config_folder, data_folder
from chatui.engines.hardware import apple, cuda, llama_cpp_gpu
from chatui.engines.hardware.cores_and_memory import available_memory, compute_threads
from chatui.engines.sources.hub.cache import hub_cache_folder
from chatui.kernels.cpu import instruction_sets

LIBRARIES = (
    "chatui",
    "torch",
    "triton",
    "mlx",
    "mlx-lm",
    "llama-cpp-python",
    "transformers",
    "accelerate",
    "tokenizers",
    "huggingface_hub",
    "numpy",
    "textual",
)


@dataclass(frozen=True, kw_only=True)
class Survey:
    system: str
    cpu: str
    threads: int
    instruction_sets: tuple[str, ...]
    total_bytes: int
    free_bytes: int
    gpus: list[cuda.GpuInfo]
    has_mps: bool
    llama_cpp_gpu: str | None
    versions: dict[str, str | None]
    folders: dict[str, Path]
    problems: list[str]


def survey(cache_dir: str | None) -> Survey:
    found, versions = cuda.visible_gpus(), {name: _version(name) for name in LIBRARIES}
    folders = {"config": config_folder(), "data": data_folder(), "cache": cache_folder(cache_dir)}
    problems = [f"The {name} folder cannot be written." for name, path in folders.items() if not _is_writable(path)]
    if not instruction_sets():
        problems.append("The C kernels were not built. Install gcc or clang, then install chatui again.")
    problems += [f"{gpu.device} is not used: {cause}." for gpu in found if (cause := cuda.why_unusable(gpu))]
    if any(not cuda.why_unusable(gpu) for gpu in found) and (lack := cuda.why_no_triton()):
        problems.append(f"{lack}. Until then, GPUs run torch's slower operations.")
    if cause := llama_cpp_gpu.why_unusable():
        problems.append(f"{cause}.")
    other_gpu = llama_cpp_gpu.find_llama_cpp_gpu()
    return Survey(
        system=platform.platform(),
        cpu=_cpu_name(),
        threads=compute_threads(),
        instruction_sets=instruction_sets(),
        total_bytes=psutil.virtual_memory().total,
        free_bytes=available_memory(),
        gpus=found,
        has_mps=apple.has_gpu(),
        llama_cpp_gpu=other_gpu.name if other_gpu else None,
        versions={"python": platform.python_version(), **versions},
        folders={**folders, "models": hub_cache_folder()},
        problems=problems,
    )


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _is_writable(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.access(path, os.F_OK))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
