"""The planner's choices, and that the picker and the load both get them."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace as replace_fields

from chatui.app.tui.picker import model_info
from chatui.app.tui.picker.items import local_item
from chatui.engines import loader
from chatui.engines.backends.native import fallbacks
from chatui.engines.backends.native import loader as native
from chatui.engines.bench.shapes import shape_config
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware import apple
from chatui.engines.models.architecture import read_architecture
from chatui.engines.models.decoder import record_shapes
from chatui.engines.planning import machine
from chatui.engines.planning.estimates import expected_plan, nearest_that_fits
from chatui.engines.planning.guard import plan_load, shortfall
from chatui.engines.planning.machine import Machine, this_machine
from chatui.engines.planning.plan import MAX_STATE_SNAPSHOTS
from chatui.engines.planning.planner import make_plan
from chatui.engines.planning.profile import packed_sizes
from chatui.engines.planning.profile_reader import custom_code_profile, from_config
from chatui.engines.planning.weight_sizes import step_bytes
from chatui.engines.sources.catalogue import CatalogueEntry
from support.gpus import fake_gpu, pretend_gpus
from support.model_files import described, write_files, write_sparse_safetensors

GB = 10**9
GEMMA_3_12B = {
    "model_type": "gemma3_text",
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "sliding_window": 1024,
    "vocab_size": 262208,
}


@pytest.fixture(autouse=True)
def not_a_mac(monkeypatch):
    monkeypatch.setattr(apple, "has_gpu", lambda: False)


def profile_of_shape(shape, **changes):
    return from_config(shape_config(shape) | changes, Path("config.json"), 0, True, 0)


def with_gpus(monkeypatch, options, *free_gb, ram_gb=64):
    pretend_gpus(monkeypatch, *(fake_gpu(index, free) for index, free in enumerate(free_gb)))
    return replace(this_machine(options), free_bytes=int(ram_gb * GB))


@pytest.mark.parametrize(
    ("free_gb", "chosen", "planned", "told"),
    [
        (64, {}, ("int8", "float", 131072), ""),
        (24, {}, ("int8", "int8", 131072), "an int8 KV cache"),
        (8, {}, ("int8", "int8", 43008), "an int8 KV cache and a context of 43,008 tokens instead of 131,072"),
        (3, {}, ("int8", "int8", 8192), "an int8 KV cache and a context of 8,192 tokens instead of 131,072"),
        (2.5, {}, ("int4", "int8", 8192), "int4 weights, an int8 KV cache and a context of 8,192 tokens"),
        (2.5, {"quant": "int8"}, ("int8", "int8", 4096), "an int8 KV cache and a context of 4,096 tokens"),
        (1.4, {}, ("int4", "int8", 2048), "int4 weights, an int8 KV cache and a context of 2,048 tokens"),
        (3, {"kv_cache": "float"}, ("int4", "float", 8192), "int4 weights and a context of 8,192 tokens"),
        (3, {"kv_cache": "float", "quant": "int8"}, ("int8", "float", 4096), "a context of 4,096 tokens"),
        (64, {"kv_cache": "int8"}, ("int8", "int8", 131072), ""),
        (3.6, {"context": 8192}, ("int8", "float", 8192), ""),
        (3, {"context": 8192}, ("int8", "int8", 8192), "an int8 KV cache"),
    ],
)
def test_the_cache_the_context_and_the_precision_give_way_in_turn(free_gb, chosen, planned, told):
    profile = profile_of_shape("smollm2-1.7b", max_position_embeddings=131072)
    plan = make_plan(profile, Machine(int(free_gb * GB)), LoadOptions(device="cpu", **chosen))
    assert plan.fits
    assert (plan.quant, plan.kv_cache, plan.context) == planned
    assert [notice.startswith(f"Using {told}") for notice in plan.notices] == [True] * bool(told)


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize("gpus", [0, 1])
def test_a_default_context_is_the_longest_that_leaves_headroom(engine, gpus, monkeypatch):
    profile, options = profile_of_shape("llama-3.2-3b", max_position_embeddings=131072), LoadOptions(engine=engine)
    cut = 0
    for free_gb in range(5, 40):
        plan = make_plan(profile, with_gpus(monkeypatch, options, *[free_gb] * gpus, ram_gb=free_gb), options)
        spare = plan.free_bytes - plan.total + plan.cache
        assert plan.fits and plan.cache <= plan.cache_budget <= spare
        if plan.context > 8192:
            assert plan.cache_budget <= min(0.75 * spare, spare - 0.5 * GB) + 1
        if 8192 < plan.context < 131072:
            assert replace(plan, context=plan.context + 1024).cache > plan.cache_budget
            cut += 1
    assert cut >= 5


@pytest.mark.parametrize("gpus", [0, 1])
def test_gemma_3_12b_plans_32768_tokens_in_under_3_5_gb(gpus, monkeypatch):
    profile, options = from_config(GEMMA_3_12B, Path(), 0, True, 0), LoadOptions(context=32768)
    plan = make_plan(profile, with_gpus(monkeypatch, options, *[80] * gpus), options)
    assert profile.parameters == pytest.approx(11.77 * GB, rel=1e-3)
    assert (plan.place, plan.kv_cache) == ("gpu" if gpus else "cpu", "float")
    token_bytes = 2 * 8 * 256 * 2
    assert (8 * 32768 + 40 * 1024) * token_bytes < plan.cache < 3.5 * GB
    assert replace(plan, kv_cache="int8").cache < 0.55 * plan.cache
    assert replace(plan, engine="transformers").cache == 48 * 32768 * token_bytes


def test_the_transformers_engine_says_that_it_has_no_int8_cache_and_no_batches():
    options = LoadOptions(device="cpu", engine="transformers", kv_cache="int8", parallel=4)
    plan = make_plan(profile_of_shape("smollm2-135m"), Machine(64 * GB), options)
    assert (plan.kv_cache, plan.parallel) == ("float", 1)
    assert [notice[:22] for notice in plan.notices] == ["Only the native engine"] * 2


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"n_layer": 2, "n_head": 2, "n_embd": 64, "n_positions": 50_000}, 50_000),
        ({"n_layer": 2, "n_head": 2, "n_embd": 64}, 8192),
        ({"n_positions": 50_000}, 8192),
        ({"n_layer": 2**30, "n_head": 2, "n_embd": 64, "n_positions": 50_000}, 8192),
    ],
    ids=["known", "unknown context", "unknown cache", "damaged"],
)
def test_a_model_s_own_context_needs_a_known_cache(config, context):
    profile = from_config({"model_type": "other"} | config, Path(), 0, True, GB)
    assert make_plan(profile, Machine(64 * GB), LoadOptions(device="cpu")).context == context


def test_a_recurrent_state_counts_with_its_snapshots():
    plan = make_plan(profile_of_shape("smollm2-135m"), Machine(64 * GB), LoadOptions(device="cpu"))
    recurrent = replace(plan, profile=replace_fields(plan.profile, state_values=1000))
    assert recurrent.cache - plan.cache == 4000 * (1 + MAX_STATE_SNAPSHOTS)


@pytest.mark.parametrize(("gpu_gb", "ram_gb"), [(8, 64), (80, 8), (80, 64)])
def test_the_cache_budget_of_a_split_fits_either_side(gpu_gb, ram_gb, monkeypatch):
    options = LoadOptions(gpu_layers=16)
    machine = with_gpus(monkeypatch, options, gpu_gb, ram_gb=ram_gb)
    plan = make_plan(profile_of_shape("llama-3-8b", max_position_embeddings=131072), machine, options)
    half = plan.cache_budget / 2
    assert (plan.place, plan.gpu_cache) == ("split", plan.cache / 2)
    assert plan.context > 8192
    assert plan.gpu_bytes - plan.gpu_cache + half < machine.gpu.free_bytes
    assert plan.ram_bytes - plan.cache / 2 + half < machine.free_bytes


def test_layers_that_share_a_cache_count_it_where_it_is_filled(monkeypatch):
    options = LoadOptions(gpu_layers=8)
    profile = profile_of_shape("llama-3-8b")
    profile = replace_fields(profile, caches={layer: spec for layer, spec in profile.caches.items() if layer < 26})
    plan = make_plan(profile, with_gpus(monkeypatch, options, 80), options)
    assert plan.gpu_cache * 13 == plan.cache


def test_an_explicit_context_is_refused_only_after_the_int8_cache_which_the_advice_names():
    def load(free_gb, **chosen):
        options = LoadOptions(device="cpu", quant="int8", context=32768, **chosen)
        return plan_load("8b", profile_of_shape("llama-3-8b"), Machine(int(free_gb * GB)), options, Monitor())

    assert load(12).kv_cache == "int8"
    with pytest.raises(ChatuiError, match=r"of context, but only .* --quant int8 --context 32768 --kv-cache int8\."):
        load(12, kv_cache="float")
    with pytest.raises(ChatuiError, match="32,768 tokens of context in an int8 KV cache, but only"):
        load(10)


def test_a_step_reads_less_of_an_int8_cache():
    arch = read_architecture(shape_config("llama-3-8b"), Path())
    assert step_bytes(arch, {}, True, 1000) == 1000 * 32 * 2 * 8 * 256
    assert step_bytes(arch, {}, True, 1000, int8=True) == 1000 * 32 * 2 * 8 * 132


@pytest.mark.parametrize("free_gb", [7.1, 7.7], ids=["before the driver's share", "after it"])
def test_a_3b_model_with_7_gb_free_on_a_gpu_gets_int8_and_8192_tokens(free_gb, monkeypatch):
    options = LoadOptions()
    plan = make_plan(profile_of_shape("llama-3.2-3b"), with_gpus(monkeypatch, options, free_gb), options)
    assert (plan.place, plan.quant, plan.context) == ("gpu", "int8", 8192)


def test_the_advice_also_lowers_the_precision_before_the_context():
    options = LoadOptions(quant="int8", context=32768)
    profile = profile_of_shape("llama-3-8b")

    def advice(free_gb):
        other = nearest_that_fits(make_plan(profile, Machine(int(free_gb * GB)), options), options)
        return other.quant, other.context

    assert [advice(10.5), advice(7), advice(5.5)] == [("int8", 16384), ("int4", 16384), ("int4", 4096)]


def test_the_advice_keeps_a_chosen_precision_that_the_picker_does_not_offer():
    profile, options = profile_of_shape("llama-3-8b"), LoadOptions(quant="int4", context=8192)
    sizes = profile.sizes | {"Q4_K_M": packed_sizes(5.4 * GB, 5 * GB)}
    refused = make_plan(replace_fields(profile, stored_quant="Q4_K_M", sizes=sizes), Machine(int(5.5 * GB)), options)
    other = nearest_that_fits(refused, options)
    assert (refused.fits, other.quant, other.context) == (False, "int4", 4096)


def test_a_refusal_names_the_memory_that_is_short(monkeypatch):
    def refusal(ram_gb, **chosen):
        options = LoadOptions(**chosen)
        return shortfall(profile_of_shape("llama-3-8b"), with_gpus(monkeypatch, options, 3.6, ram_gb=ram_gb), options)

    assert refusal(64) is None
    assert refusal(64, gpu_layers=99)[0].endswith("only 3.0 GB is free on cuda:0.")
    assert re.search(r"of RAM .* only 3.5 GB is free\.", refusal(3.5, gpu_layers=1)[0])
    assert refusal(1)[0].endswith("only 4.0 GB is free in RAM and GPU memory together.")


@pytest.mark.parametrize(
    ("device", "billions", "planned"),
    [
        ("auto", 3, ("none", True, False)),
        ("auto", 7, ("none", True, True)),
        ("cuda:0", 7, ("int8", True, False)),
        ("auto", 12, ("int4", True, False)),
        ("auto", 70, ("none", True, True)),
        ("cpu", 1, ("none", False, False)),
        ("cpu", 3, ("none", True, False)),
        ("cpu", 7, ("int8", False, False)),
    ],
)
def test_a_torch_engine_s_precision_and_spreading_follow_the_free_memory(device, billions, planned, monkeypatch):
    options = LoadOptions(device=device)
    profile = from_config({"model_type": "other"}, Path(), 0, True, billions * GB)
    plan = make_plan(profile, with_gpus(monkeypatch, options, 10.6, 10.6, ram_gb=10), options)
    assert (plan.quant, plan.bf16, plan.place == "spread") == planned


def test_a_model_with_its_own_code_stays_on_one_gpu(monkeypatch):
    plan = make_plan(custom_code_profile(7 * GB), with_gpus(monkeypatch, LoadOptions(), 10.6, 10.6), LoadOptions())
    assert (plan.quant, plan.place, plan.context) == ("int8", "gpu", 8192)


class Built(Exception):
    """Ends a load where it would read its first weight."""


class AtOnce:
    """The picker's query queue, without its thread."""

    def __init__(self, *_, **__):
        pass

    def ask(self, key, work):
        return work(None)


@pytest.mark.parametrize("engine", ["auto", "transformers"])
@pytest.mark.parametrize("where", ["gpu", "cpu"])
def test_the_picker_s_estimate_is_what_the_load_builds(where, engine, tmp_path, monkeypatch):
    config = shape_config("llama-3-8b") | {"max_position_embeddings": 32768}
    folder = write_files(tmp_path / "8b", described(config))
    write_sparse_safetensors(folder / "model.safetensors", record_shapes(read_architecture(config, Path())).shapes)
    options = LoadOptions(engine=engine)

    def build_natively(arch, weights, key, config, monitor):
        place = "split" if config.host else "cpu" if config.device.name == "cpu" else "gpu"
        raise Built(place, config.quant, config.context, config.device.bf16, config.gpu_layers)

    def build_on_transformers(files, plan, *_):
        raise Built(plan.place, plan.quant, plan.context, plan.bf16, plan.gpu_layers)

    monkeypatch.setattr(native, "build_engine", build_natively)
    monkeypatch.setattr(fallbacks, "release", lambda device: None)  # It collects garbage, which is slow.
    monkeypatch.setattr(native.PackedCache, "fetch", lambda *_: {})
    monkeypatch.setattr(loader, "_build_on_transformers", build_on_transformers)
    monkeypatch.setattr(model_info, "QueryQueue", AtOnce)
    monkeypatch.setattr(model_info, "with_bandwidth", lambda machine, *_, **__: machine)
    settings = SimpleNamespace(options_for=lambda name: options)
    picker = model_info.ModelInfo(
        SimpleNamespace(settings=settings, slot=SimpleNamespace(model=None), busy=False), None
    )
    item = local_item(CatalogueEntry(str(folder), "8b", folder, "Your folders"))

    free, seen = SimpleNamespace(bytes=0), set()
    pretend_gpus(monkeypatch)
    if where == "gpu":
        monkeypatch.setattr("chatui.engines.hardware.cuda.visible_gpus", lambda: [fake_gpu(free_gb=free.bytes / GB)])
    monkeypatch.setattr(machine, "available_memory", lambda: 32 * GB if where == "gpu" else free.bytes)
    for tenths in range(50, 241):
        free.bytes = tenths * GB // 10
        shown = expected_plan(picker.facts(item).profile, picker.machine(), picker.options(item.name))
        with pytest.raises(Built if shown.fits else ChatuiError) as raised:
            loader.load(folder, options)
        if shown.fits:
            assert raised.value.args == (shown.place, shown.quant, shown.context, shown.bf16, shown.gpu_layers)
            assert shown.context >= 8192 or shown.quant == "int4"
        else:
            assert "--ignore-memory" in str(raised.value)
        seen.add((shown.place, shown.quant, shown.context, shown.fits))
    assert len(seen) >= 15


QWEN_35B_A3B = {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "vocab_size": 248320,
}


def test_a_35b_mixture_of_experts_keeps_all_but_its_experts_on_8_gb(monkeypatch):
    profile, options = from_config(QWEN_35B_A3B, Path(), 0, True, 0), LoadOptions()
    plan = make_plan(profile, with_gpus(monkeypatch, options, 7.5, ram_gb=30), options)
    assert profile.parameters == pytest.approx(35 * GB, rel=0.03)
    assert (plan.place, plan.quant, plan.gpu_layers) == ("split", "int4", 40)
    assert plan.fits and plan.fits_on_gpu and plan.context >= 8192
    assert 25 < plan.cpu_experts < 40 and not replace(plan, cpu_experts=plan.cpu_experts - 1).fits_on_gpu
    assert f"the experts of {plan.cpu_experts} of its 40 layers run on the CPU" in plan.notices[-1]


def test_cpu_experts_says_that_a_dense_model_has_none(monkeypatch):
    options = LoadOptions(cpu_experts=3)
    plan = make_plan(profile_of_shape("smollm2-135m"), with_gpus(monkeypatch, options, 24), options)
    assert plan.place == "gpu" and "applies only to a mixture of experts" in plan.notices[0]


@pytest.mark.parametrize(("quant", "place"), [("int4", "cpu"), ("none", "gpu")])
def test_without_triton_only_float_weights_take_the_gpu(quant, place, monkeypatch):
    monkeypatch.setattr("chatui.engines.hardware.cuda.why_no_triton", lambda: "Triton needs a C compiler")
    options = LoadOptions(quant=quant)
    plan = make_plan(profile_of_shape("llama-3-8b"), with_gpus(monkeypatch, options, 80), options)
    assert plan.place == place
    assert any("a GPU without Triton" in notice for notice in plan.notices) == (place == "cpu")
