"""Which of a Mac's GPU and CPU runs a model, on a Mac that is not there."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from chatui.engines.backends.native import device_timing
from chatui.engines.backends.native.loader import plan_here
from chatui.engines.bench.shapes import shape_config
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Notice
from chatui.engines.hardware import Device, apple, cpu_device
from chatui.engines.planning import engine_choice
from chatui.engines.planning.estimates import expected_plan
from chatui.engines.planning.machine import this_machine
from chatui.engines.planning.profile_reader import from_config

TINY = from_config(shape_config("tiny"), Path(), 0, True, 0)


def choose(stored_quant=None, **options):
    """The device of a load, and its notices."""
    profile, events = TINY, []
    if stored_quant:
        profile = replace(TINY, stored_quant=stored_quant, sizes={stored_quant: TINY.sizes["int4"]})
    plan = plan_here("tiny", profile, LoadOptions(**options), Monitor(events.append))
    return plan.gpu.name if plan.gpu else "cpu", " ".join(event.text for event in events if isinstance(event, Notice))


@pytest.fixture
def mac(monkeypatch):
    """The seconds that each device takes, and the list of those that were timed."""
    seconds, timed = {"cpu": 2.0, "mps": 1.0}, []
    monkeypatch.setattr(apple, "has_gpu", lambda: True)
    monkeypatch.setattr(
        device_timing, "turn_seconds", lambda device, *_: timed.append(device.name) or seconds[device.name]
    )
    monkeypatch.setattr(Device, "start", lambda device, monitor: device)
    monkeypatch.setattr(engine_choice, "mlx_model_types", frozenset)
    return seconds, timed


@pytest.mark.parametrize(("gpu_seconds", "faster"), [(1.0, "mps"), (3.0, "cpu")])
def test_a_mac_is_timed_once(gpu_seconds, faster, mac):
    seconds, timed = mac
    seconds["mps"] = gpu_seconds
    (first, told), (second, told_again) = choose(), choose()
    assert (first, second, timed) == (faster, faster, ["cpu", "mps"])
    assert f"means {faster}" in told and not told_again


def test_a_model_of_another_size_is_timed_for_itself(mac):
    seconds, _ = mac
    seconds["mps"] = 3.0
    assert choose()[0] == "cpu"
    seconds["mps"] = 1.0
    larger = from_config(shape_config("smollm2-360m"), Path(), 0, True, 0)
    assert plan_here("larger", larger, LoadOptions(), Monitor()).gpu.name == "mps"
    assert choose() == ("cpu", "")


@pytest.mark.parametrize("change", [{"torch": "1.0"}, {"version": 99}, {"gpu_is_faster": ["mps"]}, None])
def test_a_stale_or_damaged_timing_is_taken_again(change, mac, chatui_home):
    choose()
    path = chatui_home / "cache" / "faster-device.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change) if change else "\0\0")
    assert choose()[0] == "mps"
    assert len(mac[1]) == 4


def test_a_mac_takes_its_cpu_for_a_format_without_a_packed_kernel(mac):
    assert choose("Q4_0")[0] == choose("Q4_K_M")[0] == choose("lut2", device="mps")[0] == "mps"
    device, told = choose("Q6_K")
    assert device == "cpu" and "no packed kernel for Q6_K" in told


def test_a_gpu_that_cannot_be_timed_loses_but_not_for_good(mac):
    del mac[0]["mps"]
    device, told = choose()
    assert device == "cpu" and "could not be timed" in told
    mac[0]["mps"] = 1.0
    assert choose()[0] == "mps"


def test_the_picker_times_nothing_and_follows_the_saved_timing(mac):
    def place(**options):
        return expected_plan(TINY, this_machine(LoadOptions()), LoadOptions(**options)).place

    assert (place(), place(engine="transformers"), mac[1]) == ("cpu", "gpu", [])
    choose()
    assert place() == "gpu"


@pytest.mark.parametrize("kernels", ["", "torch"])
def test_the_timing_runs_a_model(kernels, monkeypatch):
    monkeypatch.setenv("CHATUI_KERNELS", kernels)
    device = cpu_device(LoadOptions(threads=1, bf16=True), Monitor())
    assert 0 < device_timing.turn_seconds(device, TINY, Monitor()) < float("inf")
