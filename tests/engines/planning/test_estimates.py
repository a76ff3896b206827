import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec.structs import replace as replace_fields

from chatui.engines import ChatuiError, LoadOptions, load
from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware import apple, cuda
from chatui.engines.planning import machine
from chatui.engines.planning.estimates import choices, expected_plan
from chatui.engines.planning.hub_profile import inspect_hub_model
from chatui.engines.planning.local_profile import profile_of
from chatui.engines.planning.machine import Machine, after_unloading, this_machine, with_bandwidth
from chatui.engines.planning.profile_reader import from_config, from_files
from chatui.engines.planning.suggestions import STARTER, suggestions
from chatui.engines.sources.hub.file_selection import needed_files
from chatui.engines.sources.hub.names import HubName
from chatui.engines.sources.hub.repos import look_up, plan_download
from chatui.engines.sources.model_files import files_at
from support.gpus import fake_gpu, pretend_gpus
from support.mock_hub import serving_hub
from support.model_files import LLAMA_8B, described, gguf_start, model_files, write_files

GB = 10**9
CPU = LoadOptions(device="cpu")
EIGHT_B = from_config(LLAMA_8B, Path(), 16 * GB, True, 0)
FILL_THE_CONTEXT = """
import sys
from chatui.engines import *
with load(sys.argv[1], LoadOptions(device="cpu", quant="int8", context=512)) as model:
    list(model.generate(Request(messages=(Message("user", " word" * 470),), ignore_eos=True)))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.repos["org/8b"] = described(LLAMA_8B) | {"model.safetensors": b"x"}
        hub.repos["org/8b-GGUF"] = {"8b-Q8_0.gguf": gguf_start(), "odd-Q4_0.gguf": gguf_start("mamba")}
        hub.claimed_sizes = {"model.safetensors": 16 * GB, "8b-Q8_0.gguf": 8_540_000_000}
        yield hub


def free(monkeypatch, byte_count):
    monkeypatch.setattr(machine, "available_memory", lambda: int(byte_count))


def test_llama_3_8b_has_its_published_sizes():
    assert EIGHT_B.parameters == 8_030_261_248
    none, int8, _ = choices(EIGHT_B, Machine(32 * GB), CPU)
    assert (none.weights, int8.weights) == pytest.approx((16.06 * GB, 8.53 * GB), rel=1e-3)  # As llama.cpp's files.
    assert none.cache == 1 << 30


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_estimate_is_within_15_percent_of_a_real_peak(smollm_folder):
    options = replace(CPU, quant="int8", context=512)
    load(str(smollm_folder), options).close()  # The first load quantizes, which takes more.
    done = subprocess.run(
        [sys.executable, "-P", "-c", FILL_THE_CONTEXT, smollm_folder], capture_output=True, check=True
    )
    estimate = expected_plan(profile_of(smollm_folder), this_machine(options), options)
    assert estimate.total == pytest.approx(1024 * int(done.stdout), rel=0.15)


@pytest.mark.parametrize(
    ("gigabytes", "outcome"),
    [(11, ("int8", 25600)), (9.3, ("int8", 8192)), (7, ("int4", 21504)), (5.5, ("int4", 4096)), (4, None)],
)
def test_precision_and_context_give_way_to_the_free_memory(gigabytes, outcome):
    one = expected_plan(EIGHT_B, Machine(int(gigabytes * GB)), CPU)
    assert ((one.quant, one.context) if one.fits else None) == outcome


def test_the_picker_s_sizes_are_for_a_usual_chat_and_its_verdict_is_the_load_s():
    for tenths in range(40, 400, 3):
        machine = Machine(tenths * GB // 10)
        loaded, shown = expected_plan(EIGHT_B, machine, CPU), choices(EIGHT_B, machine, CPU)
        (marked,) = (one for one in shown if one.quant == loaded.quant)
        assert marked.context == 8192
        assert marked.fits == (loaded.fits and loaded.context >= 8192)


def test_a_gpu_s_memory_and_bandwidth_count(monkeypatch):
    def on_gpu(gigabytes):
        gpu = cuda.GpuInfo(0, "GPU", (8, 0), 80 * GB, gigabytes * GB, 1e12)
        monkeypatch.setattr(cuda, "visible_gpus", lambda: [gpu])
        return expected_plan(EIGHT_B, replace(this_machine(LoadOptions()), bandwidth=3e10), LoadOptions())

    monkeypatch.setattr(apple, "has_gpu", lambda: False)
    monkeypatch.setattr(cuda, "torch_cuda_version", lambda: (12, 8))
    free(monkeypatch, 4 * GB)
    large, middling, small = map(on_gpu, (24, 12, 4))
    assert [(one.quant, one.place) for one in (large, middling, small)] == [
        ("none", "gpu"),
        ("int8", "gpu"),
        ("int4", "split"),
    ]
    assert small.tokens_per_s < large.tokens_per_s < middling.tokens_per_s < 1e12 / 8e9


def test_only_the_chosen_experts_count_for_speed():
    sparse = LLAMA_8B | {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 2}
    profile = from_config(sparse | {"moe_intermediate_size": 7168}, Path(), 0, True, 0)
    dense, experts = (expected_plan(one, Machine(999 * GB, bandwidth=3e10), CPU) for one in (EIGHT_B, profile))
    assert experts.weights > 5 * dense.weights
    assert experts.tokens_per_s == pytest.approx(dense.tokens_per_s, rel=0.02)


def test_the_bandwidth_is_measured_once_and_never_during_a_reply():
    assert with_bandwidth(Machine(8 * GB), CPU, is_busy=True).bandwidth == 0
    first = with_bandwidth(Machine(8 * GB), CPU).bandwidth
    assert with_bandwidth(Machine(8 * GB), CPU).bandwidth == first > 0


def test_the_hub_s_config_and_sizes_give_the_same_profile_as_the_download(hub, tmp_path):
    hub.repos["org/tiny"] = model_files()
    offer = inspect_hub_model(
        *plan_download(HubName("org/tiny"), look_up("org/tiny", Monitor()), True, Monitor()), Monitor()
    )
    assert offer.profile == profile_of(write_files(tmp_path / "tiny", hub.repos["org/tiny"]))
    assert (offer.profile.has_template, offer.size) == (True, sum(map(len, hub.repos["org/tiny"].values())))
    assert hub.downloads == []
    assert not (tmp_path / "hub").exists()


def test_a_kept_profile_follows_its_files(tmp_path):
    folder = write_files(tmp_path / "tiny", model_files())
    assert profile_of(folder).engine == "native"
    assert profile_of(folder) == from_files(files_at(folder))  # The kept one.
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "gpt_neox"}))
    assert (profile_of(folder).engine, profile_of(folder).context) == ("transformers", 512)


@pytest.mark.parametrize(
    ("name", "gigabytes", "message"),
    [
        ("org/8b", 7, r"needs about 9.2 GB as int8 .* only 7.0 GB is free.*would fit .* --quant int4 --context 8192"),
        ("org/8b", 2, r"Nothing was downloaded. Models of up to about 2.3B.*--ignore-memory"),
        ("org/8b-GGUF:Q8_0", 2, r"org/8b-GGUF:Q8_0 needs about 9.\d GB as Q8_0"),
        ("org/8b-GGUF:Q4_0", 99, r"was not downloaded.*unsupported architecture: mamba"),
    ],
)
def test_a_model_that_cannot_run_is_stopped_before_its_download(
    hub, monkeypatch, name, gigabytes, message, without_llama_cpp
):
    free(monkeypatch, gigabytes * GB)
    with pytest.raises(ChatuiError, match=message):
        load(name, replace(CPU, quant="auto" if ":" in name else "int8", context=8192))
    assert hub.downloads == []


def test_a_load_that_cannot_fit_is_stopped_unless_the_user_insists(tmp_path, monkeypatch):
    folder = str(write_files(tmp_path / "tiny", model_files()))
    free(monkeypatch, 10**6)
    with pytest.raises(ChatuiError, match="only 1 MB is free"):
        load(folder, CPU)
    with load(folder, replace(CPU, ignore_memory=True)) as model:
        assert model.info.engine == "native"


def test_fp8_counts_at_16_bits_on_the_transformers_engine_which_expands_it():
    config = {"model_type": "cohere", "quantization_config": {"quant_method": "fp8"}}
    profile = from_config(config, Path("config.json"), 10 * GB, True, 0)
    assert (profile.engine, profile.sizes["none"].float16.total) == ("transformers", 20 * GB)


def test_suggestions_grow_with_memory_and_speed():
    def best(gigabytes, bandwidth):
        found = suggestions(Machine(int(gigabytes * GB), bandwidth=bandwidth), CPU)
        assert found[0] == STARTER
        return found[-1].profile.parameters / 1e9

    assert best(1, 1e11) < best(2, 1e11) < best(6, 1e11) < best(12, 1e11) < best(32, 1e11)
    assert best(12, 1e10) < best(12, 1e11)


@pytest.mark.parametrize("free_gigabytes", [10, 13, 15, 22, 30, 60])
def test_a_machine_of_16_gb_or_more_is_offered_a_mixture_of_experts(free_gigabytes):
    found = suggestions(Machine(free_gigabytes * GB, bandwidth=5e10), CPU)
    weights = [sizes.float16 for one in found for sizes in one.profile.sizes.values()]
    assert any(each.per_token < each.total / 4 for each in weights)


def test_the_starter_s_figures_are_those_of_the_real_model():
    from huggingface_hub import snapshot_download

    patterns = {"allow_patterns": ["*.json", "*.safetensors", "*.txt"], "ignore_patterns": ["*/*"]}
    folder = Path(snapshot_download(STARTER.name, **patterns))
    real, typed = profile_of(folder), STARTER.profile
    assert replace_fields(typed, sizes={}) == replace_fields(real, sizes={})
    assert typed.sizes.keys() == real.sizes.keys()
    for quant in real.sizes:
        for bf16 in (False, True):
            ours, theirs = typed.sizes[quant].at(bf16), real.sizes[quant].at(bf16)
            assert (ours.total, ours.per_token) == pytest.approx((theirs.total, theirs.per_token), rel=0.005)
    needed = needed_files(HubName(STARTER.name), [path.name for path in folder.iterdir()], lambda index: [])
    assert STARTER.size == pytest.approx(sum((folder / name).stat().st_size for name in needed), rel=0.01)


@pytest.mark.parametrize(
    ("engine", "device", "quant", "freed"),
    [
        ("native", "cpu", "int8", (0, 0)),  # Its packed file is mapped, which counts as free already.
        ("native", "cpu", "none", (GB, 0)),
        ("transformers", "cpu", "int8", (GB, 0)),
        ("native", "cuda:0", "int8", (0, GB)),
    ],
)
def test_the_loaded_model_s_memory_counts_as_free(engine, device, quant, freed, monkeypatch):
    pretend_gpus(monkeypatch, fake_gpu())
    rest = {"kernels": "", "bf16": True, "context": 16, "vocab_size": 1, "threads": 1}
    before = this_machine(LoadOptions(device="cuda"))
    after = after_unloading(before, EngineInfo(engine=engine, device=device, quant=quant, weight_bytes=GB, **rest))
    assert (after.free_bytes - before.free_bytes, after.gpu_memory - before.gpu_memory) == freed
