"""The compiled kernels on an emulated GPU, which needs a process of its own: Triton cannot also interpret there."""

import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

pytest.importorskip("triton", reason="Triton installs on Linux only")

import triton
import triton.language as tl

from chatui.engines.core.progress import Monitor
from chatui.engines.doctor.checks import check_device, devices_to_check
from chatui.kernels.cuda.launch import Launch
from chatui.kernels.ops import KernelFailure
from support.gpus import EMULATING, INTERPRETING, fake_gpu, pretend_gpus

emulated_only = pytest.mark.skipif(not EMULATING, reason="runs in the process that emulates a GPU")


@pytest.mark.skipif(not INTERPRETING, reason="stands in for a GPU, and one is here")
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_on_an_emulated_gpu(architecture, tmp_path):
    report = tmp_path / "report.xml"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-P", "-m", "pytest", "-x", "-p", "no:cacheprovider", "--tb=short", __file__]
    command.append(f"--junitxml={report}")
    result = subprocess.run(command, capture_output=True, text=True, env=environment | {"EMULATED_GPU": architecture})
    if (unknown := re.search("not emulated: .*", result.stdout)) and not os.environ.get("CI"):
        pytest.skip(f"Triton {triton.__version__} emits what is {unknown[0]}")
    assert result.returncode == 0, result.stdout[-5000:]
    skipped = [case.get("name") for case in ElementTree.parse(report).iterfind(".//testcase[skipped]")]
    assert skipped == ["test_on_an_emulated_gpu[80]", "test_on_an_emulated_gpu[90]"]


@emulated_only
def test_doctor_finds_nothing_in_bfloat16(monkeypatch):
    pretend_gpus(monkeypatch, fake_gpu())
    (device,) = devices_to_check("cuda:0", Monitor())
    assert (device.kernels, device.precision) == ("triton", "bfloat16")
    faults = [str(outcome) for outcome in check_device(device, Monitor()) if not outcome.passed]
    if faults:
        pytest.fail("\n".join(faults))


@triton.jit
def reverse_kernel(x, START: tl.constexpr, WAITS: tl.constexpr):
    index = tl.arange(0, 128)
    values = tl.load((x + START).to(tl.pointer_type(tl.int32)) + index)
    if WAITS:
        tl.debug_barrier()
    tl.store(x.to(tl.pointer_type(tl.int32)) + 127 - index, values)


def reversed_in_place(start=0, waits=True):
    x = torch.arange(128, dtype=torch.int32)
    Launch(reverse_kernel, (1,), x.view(torch.int8), start, waits)()
    return x.tolist()


@emulated_only
def test_a_missing_barrier_shows():
    assert reversed_in_place() == [*range(127, -1, -1)] != reversed_in_place(waits=False)


@emulated_only
@pytest.mark.parametrize(("start", "fault"), [(4, "outside the kernel's tensors"), (1, "misaligned")])
def test_a_bad_address_is_refused(start, fault):
    with pytest.raises(KernelFailure, match=fault):
        reversed_in_place(start)
