"""Installs this clone into the Python that runs this script. The Makefile calls it."""

import argparse
import compileall
import ctypes
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CPU_TORCH_INDEX = os.environ.get("CPU_TORCH_INDEX", "https://download.pytorch.org/whl/cpu")
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def cpu_torch_in(*index: str) -> str | None:
    """The newest CPU build that pip sees, as a requirement."""
    listing = [*PIP, "index", "versions", "torch", "--retries", "0", "--timeout", "10", *index]
    build = re.search(r"[\d.]+\+cpu\b", subprocess.run(listing, capture_output=True, text=True).stdout)
    return f"torch=={build[0]}" if build else None


def install(torch: str, extras: list[str]) -> int:
    command = [*PIP, "install", "--editable", f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)]
    # The default build for Linux brings 4 GB of CUDA libraries.
    if torch != "torch" or sys.platform != "linux" or has_nvidia_driver() or importlib.util.find_spec("torch"):
        return subprocess.call([*command, torch])
    if build := cpu_torch_in():
        return subprocess.call([*command, build])
    if build := cpu_torch_in("--index-url", CPU_TORCH_INDEX):
        with tempfile.TemporaryDirectory() as folder:  # Only torch is taken from that index.
            if not subprocess.call([*PIP, "download", "--no-deps", "-d", folder, "-i", CPU_TORCH_INDEX, build]):
                return subprocess.call([*command, "--find-links", folder, build])
    print("No CPU build of torch could be had, so the larger CUDA build is installed.", flush=True)
    return subprocess.call([*command, torch])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default="torch")
    parser.add_argument("extras", nargs="*")
    arguments = parser.parse_args()
    if status := install(arguments.torch, arguments.extras):
        sys.exit(status)
    for package in ("app", "engines", "kernels"):
        compileall.compile_dir(ROOT / package, quiet=1)
    if not any((ROOT / "kernels" / "cpu").glob("_runtime*.so")):
        print(
            "The C kernels could not be built, so chatui will be several times slower on the CPU. Install gcc or "
            f"clang and Python's headers, then run `{sys.executable} -m pip install -v -e .`, which shows any errors.",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main()
