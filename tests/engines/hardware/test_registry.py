import json
import subprocess
import sys
from pathlib import Path

import pytest

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Notice
from chatui.engines.hardware import apple, choose_device, cuda, registry
from support.gpus import card, pretend_cards
from support.programs import require_programs


def choose(stored_quant=None, **options):
    events = []
    device = choose_device(LoadOptions(**options), Monitor(events.append), stored_quant)
    return device, " ".join(event.text for event in events if isinstance(event, Notice))


@pytest.fixture(autouse=True)
def not_a_mac(monkeypatch):
    monkeypatch.setattr(apple, "has_gpu", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_cards_are_read_from_the_driver(tmp_path, monkeypatch):
    require_programs("cc")
    library = str(tmp_path / "driver.so")
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("fake_driver.c"), "-o", library], check=True)
    monkeypatch.setattr(cuda, "DRIVER_LIBRARY", library)
    monkeypatch.setattr(cuda, "MONITORING_LIBRARY", library)
    first, second = cuda.visible_cards()
    assert first == cuda.Card(0, "Fake 10", (9, 0), 80_000_000_000, 7_000_000_000, 3.35232e12)
    assert (second.device, second.free_bytes) == ("cuda:1", 10_000_000_000)
    monkeypatch.setattr(cuda, "MONITORING_LIBRARY", str(tmp_path / "missing.so"))
    assert cuda.visible_cards()[0].free_bytes == 80_000_000_000


def test_choosing_imports_no_heavy_library():
    program = (
        "import sys; from chatui.engines.hardware import apple, cards, choosing as c;"
        "apple.has_gpu = lambda: False; c.choose_device(c.LoadOptions(), c.Monitor()); c.torch_has_cuda();"
        "print(sorted({'torch', 'transformers', 'triton'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True).stdout == "[]\n"


def test_torchs_build_is_read_without_importing_it():
    import torch

    assert registry.torch_has_cuda() == (torch.version.cuda is not None)


@pytest.mark.parametrize(
    ("options", "name", "precision"),
    [
        ({}, "cuda:1", "bfloat16"),
        ({"device": "cuda"}, "cuda:1", "bfloat16"),
        ({"device": "cuda:2"}, "cuda:2", "float16"),
        ({"device": "cuda:0", "bf16": False}, "cuda:0", "float32"),
        ({"device": "cpu"}, "cpu", "bfloat16"),
        ({"gpu_layers": 0}, "cpu", "bfloat16"),
    ],
)
def test_the_freest_card_is_taken_unless_one_is_named(options, name, precision, monkeypatch):
    pretend_cards(monkeypatch, card(0, 5), card(1, 20), card(2, 11, capability=(7, 5)))
    device, _ = choose(**options)
    assert (device.name, device.precision) == (name, precision)


@pytest.mark.parametrize(
    ("found", "asked", "told"),
    [
        (0, "cuda", "no device cuda on this machine: no NVIDIA driver reports a card. Use --device with one of: cpu."),
        (2, "cuda:2", "it has 2 CUDA cards. Use --device with one of: cpu, cuda:0, cuda:1."),
        (1, "mps", "it is not a Mac with Apple silicon. Use --device with one of: cpu, cuda:0."),
    ],
)
def test_a_device_that_is_not_there_is_a_clear_error(found, asked, told, monkeypatch):
    pretend_cards(monkeypatch, *map(card, range(found)))
    with pytest.raises(ChatuiError) as raised:
        choose(device=asked)
    assert told in str(raised.value)


def test_a_torch_without_cuda_is_named_as_the_cause(monkeypatch):
    pretend_cards(monkeypatch, card())
    monkeypatch.setattr(registry, "torch_has_cuda", lambda: False)
    device, told = choose()
    assert device.name == "cpu" and "built without CUDA" in told
    with pytest.raises(ChatuiError, match="built without CUDA"):
        choose(device="cuda")


@pytest.fixture
def mac(monkeypatch):
    """The seconds that each device takes, and the list of those that were timed."""
    seconds, timed = {"cpu": 2.0, "mps": 1.0}, []
    monkeypatch.setattr(apple, "has_gpu", lambda: True)
    monkeypatch.setattr(apple, "turn_seconds", lambda device, *rest: timed.append(device) or seconds[device])
    return seconds, timed


@pytest.mark.parametrize(("gpu_seconds", "faster"), [(1.0, "mps"), (3.0, "cpu")])
def test_a_mac_is_timed_once(gpu_seconds, faster, mac):
    seconds, timed = mac
    seconds["mps"] = gpu_seconds
    (first, told), (second, told_again) = choose(), choose()
    assert (first.name, second.name, timed) == (faster, faster, ["cpu", "mps"])
    assert f"means {faster}" in told and not told_again


@pytest.mark.parametrize("change", [{"torch": "1.0"}, {"version": 99}, {"faster": ["mps"]}, None])
def test_a_stale_or_damaged_timing_is_taken_again(change, mac, chatui_home):
    choose()
    path = chatui_home / "cache" / "faster-device.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change) if change else "\0\0")
    assert choose()[0].name == "mps"
    assert len(mac[1]) == 4


def test_a_mac_takes_its_cpu_for_a_format_without_a_packed_kernel(mac):
    assert choose("Q4_0")[0].name == choose("lut2", device="mps")[0].name == "mps"
    device, told = choose("Q4_K_M")
    assert device.name == "cpu" and "no packed kernel for Q4_K_M" in told


def test_a_gpu_that_cannot_be_timed_loses_but_not_for_good(mac):
    del mac[0]["mps"]
    device, told = choose()
    assert device.name == "cpu" and "could not be timed" in told
    mac[0]["mps"] = 1.0
    assert choose()[0].name == "mps"


def test_the_timing_runs_a_model(monkeypatch):
    monkeypatch.setattr(apple, "RACE_SHAPE", "tiny")
    assert 0 < apple.turn_seconds("cpu", LoadOptions(threads=1), Monitor()) < float("inf")
