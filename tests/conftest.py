import os
import sys
import time
from pathlib import Path

import pytest

# With the root on the path, our `kernels` folder would shadow the package of that name that transformers imports.
ROOT = Path(__file__).resolve().parent.parent
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]

# The tests run in two processes, and OpenMP threads that spin while they wait crawl beside another.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Triton reads this once, when it is imported.
if not Path("/dev/nvidiactl").exists() and "EMULATED_GPU" not in os.environ:
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session", autouse=True)
def emulated_gpu():
    if architecture := os.environ.get("EMULATED_GPU"):
        from support.emulated_gpu import EmulatedGpu

        EmulatedGpu(int(architecture))


@pytest.fixture(autouse=True)
def chatui_home(tmp_path, monkeypatch):
    home = tmp_path / "chatui-home"
    monkeypatch.setenv("CHATUI_HOME", str(home))
    return home


def download(repo):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repo, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns=["*/*"]))


@pytest.fixture(scope="session")
def smollm_folder():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def distilgpt2_folder():
    return download("distilbert/distilgpt2")


@pytest.fixture
def next_day():
    """Calling it moves the local time on by 24 hours."""
    with pytest.MonkeyPatch.context() as patch:

        def set_zone(zone):
            patch.setenv("TZ", zone)
            time.tzset()

        set_zone("WEST+12")
        yield lambda: set_zone("EAST-12")
    time.tzset()


@pytest.fixture
def without_llama_cpp(monkeypatch):
    monkeypatch.setattr("chatui.engines.hardware.llama_cpp_gpu.is_installed", lambda: False)
