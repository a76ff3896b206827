"""The planner's choices, and that the picker and the load both get them."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace as replace_fields

from chatui.app.tui.picker import model_info
from chatui.app.tui.picker.items import local_item
from chatui.engines import loader
from chatui.engines.backends.native import loader as native
from chatui.engines.bench.shapes import shape_config
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.hardware import apple
from chatui.engines.models.architecture import read_architecture
from chatui.engines.models.decoder import record_shapes
from chatui.engines.planning import machine
from chatui.engines.planning.estimates import expected_plan, nearest_that_fits
from chatui.engines.planning.guard import shortfall
from chatui.engines.planning.machine import Machine, this_machine
from chatui.engines.planning.planner import make_plan
from chatui.engines.planning.profile import packed_sizes
from chatui.engines.planning.profile_reader import custom_code_profile, from_config
from chatui.engines.sources.catalogue import CatalogueEntry
from support.gpus import fake_gpu, pretend_gpus
from support.model_files import described, write_files, write_sparse_safetensors

GB = 10**9


@pytest.fixture(autouse=True)
def not_a_mac(monkeypatch):
    monkeypatch.setattr(apple, "has_gpu", lambda: False)


def profile_of_shape(shape, **changes):
    return from_config(shape_config(shape) | changes, Path("config.json"), 0, True, 0)


def with_gpus(monkeypatch, options, *free_gb, ram_gb=64):
    pretend_gpus(monkeypatch, *(fake_gpu(index, free) for index, free in enumerate(free_gb)))
    return replace(this_machine(options), free_bytes=int(ram_gb * GB))


@pytest.mark.parametrize(
    ("free_gb", "chosen", "quant", "context", "told"),
    [
        (64, {}, "int8", 8192, []),
        (3, {}, "int4", 8192, ["Using int4"]),
        (3, {"quant": "int8"}, "int8", 4096, ["4,096 tokens instead of 8,192"]),
        (1.8, {}, "int4", 2048, ["Using int4", "2,048 tokens"]),
        (3, {"context": 8192, "quant": "int8"}, "int8", 8192, []),
    ],
)
def test_context_and_precision_shrink_with_the_memory(free_gb, chosen, quant, context, told):
    profile = profile_of_shape("smollm2-1.7b", max_position_embeddings=131072)
    plan = make_plan(profile, Machine(int(free_gb * GB)), LoadOptions(device="cpu", **chosen))
    assert (plan.quant, plan.context) == (quant, context)
    assert all(text in notice for text, notice in zip(told, plan.notices, strict=True))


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

    assert [advice(12), advice(9.3), advice(5.9)] == [("int8", 16384), ("int4", 16384), ("int4", 4096)]


def test_the_advice_keeps_a_chosen_precision_that_the_picker_does_not_offer():
    profile, options = profile_of_shape("llama-3-8b"), LoadOptions(quant="int4", context=8192)
    sizes = profile.sizes | {"Q4_K_M": packed_sizes(5.4 * GB, 5 * GB)}
    refused = make_plan(replace_fields(profile, stored_quant="Q4_K_M", sizes=sizes), Machine(int(5.9 * GB)), options)
    other = nearest_that_fits(refused, options)
    assert (refused.fits, other.quant, other.context) == (False, "int4", 4096)


def test_a_refusal_names_the_memory_that_is_short(monkeypatch):
    def refusal(ram_gb, **chosen):
        options = LoadOptions(**chosen)
        return shortfall(profile_of_shape("llama-3-8b"), with_gpus(monkeypatch, options, 3.6, ram_gb=ram_gb), options)

    assert refusal(64) is None
    assert refusal(64, gpu_layers=99)[0].endswith("only 3.0 GB is free on cuda:0.")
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
    config = shape_config("llama-3-8b")
    folder = write_files(tmp_path / "8b", described(config))
    write_sparse_safetensors(folder / "model.safetensors", record_shapes(read_architecture(config, Path())).shapes)
    options = LoadOptions(engine=engine)

    def build_natively(arch, weights, key, config, monitor):
        place = "split" if config.host else "cpu" if config.device.name == "cpu" else "gpu"
        raise Built(place, config.quant, config.context, config.device.bf16, config.gpu_layers)

    def build_on_transformers(files, plan, *_):
        raise Built(plan.place, plan.quant, plan.context, plan.bf16, plan.gpu_layers)

    monkeypatch.setattr(native, "build_engine", build_natively)
    monkeypatch.setattr(native, "release", lambda device: None)  # It collects garbage, which is slow.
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
            assert shown.context == 8192 or shown.quant == "int4"
        else:
            assert "--ignore-memory" in str(raised.value)
        seen.add((shown.place, shown.quant, shown.context, shown.fits))
    assert len(seen) >= 5
