"""The first load on a GPU, which is checked against the CPU. torch's operations stand in for the GPU's."""

from dataclasses import replace

import pytest

from chatui.engines.backends.native import gpu_check
from chatui.engines.bench.shapes import random_engine
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Notice
from chatui.engines.hardware import Device
from chatui.kernels.reference.ops import TorchOps
from support.gpus import fake_gpu, pretend_gpus

REAL_CHECK = gpu_check.check_gpu
CHECKING = "Checking the GPU (first time only)"


def load(layout="dense", **options):
    events = []
    info = random_engine("tiny", LoadOptions(context=64, **options), layout, Monitor(events.append)).info
    return info, " ".join(event.text if isinstance(event, Notice) else event.stage for event in events)


@pytest.fixture
def with_gpu(monkeypatch):
    def pretend(gpu):
        pretend_gpus(monkeypatch, gpu)
        monkeypatch.setattr(gpu_check, "check_gpu", REAL_CHECK)

    monkeypatch.setattr("chatui.engines.hardware.cuda.why_no_triton", lambda: "Triton is not installed")
    pretend(fake_gpu())
    return pretend


@pytest.fixture
def wrong_gpu(with_gpu, monkeypatch):
    """Its attention does nothing."""
    sound_open = Device.open

    def open_ops(device, *rest):
        ops = sound_open(device, *rest)
        if device.name != "cpu":
            assert isinstance(ops, TorchOps)
            ops.attend = lambda *_, **__: None
        return ops

    monkeypatch.setattr(Device, "open", open_ops)


@pytest.mark.parametrize("layout", ["dense", "int8", "int4"])
def test_a_sound_gpu_is_checked_once_for_each_driver(layout, with_gpu):
    (info, first), (_, second) = load(layout, device="cuda"), load(layout, device="cuda")
    assert info.kernels == "torch" and CHECKING in first and CHECKING not in second
    with_gpu(replace(fake_gpu(), name="Another GPU", driver_cuda=13000))
    assert CHECKING in load(layout, device="cuda")[1]


def test_a_new_version_of_a_library_is_checked_again(with_gpu, monkeypatch):
    load()
    monkeypatch.setattr("importlib.metadata.version", lambda library: "99")
    assert CHECKING in load()[1]


def test_a_wrong_gpu_gives_way_to_the_cpu_and_says_so_each_time(wrong_gpu):
    for _ in range(2):
        info, told = load()
        assert info.kernels != "torch" and "cuda:0 gave wrong results" in told and "the CPU runs the model" in told


def test_a_wrong_gpu_that_was_asked_for_is_an_error(wrong_gpu):
    with pytest.raises(ChatuiError, match=r"gave wrong results.*--device cpu"):
        load(device="cuda")
