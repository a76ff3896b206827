import copy
import json
from importlib.util import find_spec

import pytest
import torch
import transformers

from chatui.engines.backends.transformers import forward, module_loader
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.rounding import round_to_int8
from chatui.engines.hardware import cpu_device
from chatui.kernels.layouts import Dense
from chatui.kernels.torch_layers import PackedLinear, Workspace
from support.loaded import IDS, error_from, loaded
from support.research_models import logits_of
from support.tiny_models import SIZES, save_tiny_model, write_json

MILD = {"initializer_range": 0.05}  # Sharp random attention would magnify any rounding.


def with_transformers(folder, **options):
    return loaded(folder, engine="transformers", **options)


@pytest.mark.parametrize("kernels", ["", "torch", "triton"])
def test_a_packed_linear_matches_its_expanded_weights(monkeypatch, kernels):
    if kernels == "triton" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    pytest.importorskip(kernels or "torch")
    monkeypatch.setenv("CHATUI_KERNELS", kernels)
    torch.manual_seed(0)
    original = torch.nn.Linear(72, 40).requires_grad_(False)
    matrix = round_to_int8(Dense(original.weight.numpy()))
    ops = cpu_device(LoadOptions(threads=1, bf16=False), Monitor()).open(4)
    layer = PackedLinear(original, matrix, Workspace(ops, torch.float32))
    expanded = torch.from_numpy(matrix.expand())
    inputs = [torch.randn(shape) for shape in ((72,), (1, 1, 72), (2, 5, 72), (0, 72))]
    for x, result in zip(inputs, [layer(x) for x in inputs], strict=True):
        torch.testing.assert_close(result, x @ expanded.T + original.bias, atol=0.02, rtol=0)
    assert (layer.in_features, layer.weight.dtype) == (72, torch.float32)
    assert torch.equal(layer.weight.T @ torch.eye(40), expanded.T)


def error_of_plain_rounding(module, bits, group, dtype):
    """What rounding the weights alone costs, with a scale and an offset for each group."""
    rounded = copy.deepcopy(module)
    for name, weight in rounded.named_parameters():
        if weight.ndim == 2 and weight.shape[1] % group == 0:
            steps = 255 if "layers" not in name and ".h." not in name else 2**bits - 1
            groups = weight.data.view(-1, group)
            low, high = groups.aminmax(dim=1, keepdim=True)
            scale = (high - low).clamp(min=1e-9) / steps
            groups.copy_(((groups - low) / scale).round() * scale + low)
    exact, rough = (each(torch.tensor([IDS])).logits.float() for each in (module, rounded.to(dtype)))
    return ((rough - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("diffllama", {"quant": "int8"}),
        ("diffllama", {"quant": "int4"}),
        ("gpt2", {"quant": "int8", "bf16": True}),
        ("gpt2", {"quant": "int4"}),
        ("gemma2", {"quant": "int8"}),
        ("mamba", {"quant": "int8"}),
    ],
    ids=str,
)
def test_quantized_layers_stay_close_to_the_floats(tmp_path, model_type, options):
    module = save_tiny_model(tmp_path, model_type, **MILD)
    model = with_transformers(tmp_path, **options)
    dtype = torch.bfloat16 if options.get("bf16") else torch.float32
    # int8 also rounds the activations, and has no offsets. int4 is calibrated, and must beat plain rounding.
    bits, group, allowance = (8, 32, 2) if options["quant"] == "int8" else (4, 64, 1)
    limit = allowance * error_of_plain_rounding(module, bits, group, dtype)
    assert 1e-4 < error_from(model, logits_of(module, IDS)) < limit
    assert (model.info.quant, model.info.kernels != "torch") == (options["quant"], True)
    assert model.info.weight_bytes < 0.55 * sum(weight.nbytes for weight in module.parameters())


@pytest.mark.parametrize("has_vision", [False, True])
def test_a_second_load_reads_no_linear_layer_of_the_original(tmp_path, monkeypatch, has_vision):
    module = save_tiny_model(tmp_path, "diffllama", tie_word_embeddings=True, **MILD)
    if has_vision:
        vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision["vision_use_head"] = False
        config = transformers.Gemma3Config(text_config=SIZES | MILD, vision_config=vision, tie_word_embeddings=False)
        module = transformers.Gemma3ForConditionalGeneration(config)
        module.save_pretrained(tmp_path)
    first = with_transformers(tmp_path, quant="int8")
    assert error_from(first, logits_of(module, IDS)) < 0.1
    names, read = [], module_loader._read
    monkeypatch.setattr(module_loader, "_read", lambda tensor: names.append(tensor.name) or read(tensor))
    assert error_from(with_transformers(tmp_path, quant="int8"), logits_of(module, IDS)) == error_from(
        first, logits_of(module, IDS)
    )
    assert any("norm" in name for name in names)
    assert [name for name in names if name.endswith(("_proj.weight", "lm_head.weight"))] == []


@pytest.mark.parametrize("quant", ["none", "int8"])
def test_weights_that_do_not_fit_the_config_are_all_listed(tmp_path, quant):
    save_tiny_model(tmp_path, "diffllama")
    config = json.loads((tmp_path / "config.json").read_text())
    write_json(tmp_path / "config.json", config | {"num_hidden_layers": 6, "intermediate_size": 96})
    with pytest.raises(
        ChatuiError, match=r"layers\.\{2-5\}\.self_attn\.v_proj.*1\.mlp\.up_proj\.weight is \[128, 64\]"
    ):
        with_transformers(tmp_path, quant=quant)


def test_attention_is_sdpa_whatever_the_model_was_trained_with(tmp_path):
    save_tiny_model(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    write_json(tmp_path / "config.json", config | {"_attn_implementation": "flash_attention_2"})
    assert with_transformers(tmp_path).engine._forward.module.config._attn_implementation == "sdpa"


def test_compiling_happens_in_the_warm_up_and_keeps_the_logits(tmp_path, monkeypatch):
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *arguments: runs.append(graph) or graph(*arguments)

    monkeypatch.setattr(forward, "BACKEND", backend)
    save_tiny_model(tmp_path, num_hidden_layers=1)
    expected = with_transformers(tmp_path, quant="int8").engine.feed(IDS, "all")
    with with_transformers(tmp_path, quant="int8", compile=True) as model:
        runs.clear()
        assert error_from(model, expected) < 1e-2
    assert (len(graphs), len(runs)) == (1, 2)


def test_a_failed_compile_falls_back_with_a_notice(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_, **__: 1 / 0)
    module = save_tiny_model(tmp_path)
    with with_transformers(tmp_path, compile=True) as model:
        assert "torch.compile failed (division by zero)" in model.notices
        assert error_from(model, logits_of(module, IDS)) < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "GPTQ.*pip install gptqmodel optimum"),
        ({"quantization_config": {"quant_method": "AWQ"}}, "AWQ.*pip install gptqmodel"),
        ({"quantization_config": {"load_in_4bit": True}}, "pip install bitsandbytes"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "MLX.*--engine mlx"),
        ({"quantization_config": {"quant_method": "novel"}}, "novel, which transformers does not know"),
    ],
    ids=str,
)
def test_other_tools_checkpoints_name_what_they_need(tmp_path, monkeypatch, settings, message):
    def only_transformers(package):
        return find_spec(package) if package == "transformers" else None

    monkeypatch.setattr("chatui.engines.planning.transformers_support.find_spec", only_transformers)
    save_tiny_model(tmp_path)
    write_json(tmp_path / "config.json", json.loads((tmp_path / "config.json").read_text()) | settings)
    with pytest.raises(ChatuiError, match=message):
        loaded(tmp_path, engine="transformers")
