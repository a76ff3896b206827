import json
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.bitnet import pack_weights

from chatui.engines.core.errors import ChatuiError
from chatui.engines.formats.bitnet import read_bitnet, take_ternary_entries
from chatui.engines.formats.safetensors import list_tensors
from support.families import open_native, random_ids, save_case, true_logits
from support.products import c_product, torch_product
from support.tiny_models import write_json


def read_matrix(tmp_path, packed, linear_class):
    tensors = {"n.weight": torch.tensor(packed, dtype=torch.uint8), "n.weight_scale": torch.tensor([2.0])}
    save_file(tensors, tmp_path / "model.safetensors")
    bitnet = read_bitnet({"linear_class": linear_class}, tmp_path)
    return take_ternary_entries(list_tensors(tmp_path / "model.safetensors"), bitnet)["n.weight"].read()


@pytest.mark.parametrize("product", [c_product, torch_product])
@pytest.mark.parametrize(
    ("linear_class", "expected"),
    [("bitlinear", [0.6496, -0.1496, -0.5, 0.6496]), ("autobitlinear", [2.5984, -0.5984, -2, 2.5984])],
)
def test_worked_example(linear_class, expected, product, tmp_path):
    matrix = read_matrix(tmp_path, [[0x92, 0x24]], linear_class)
    assert product(matrix, np.float32([[0.3, -1]]))[0] == pytest.approx(expected, abs=5e-5)


def test_a_byte_holds_rows_that_lie_a_quarter_apart(tmp_path):
    assert (read_matrix(tmp_path, [[0x92], [0x24]], "autobitlinear").expand() / 2).T.tolist() == [
        [1, -1, -1, 0, 0, 1, 1, -1]
    ]


def test_a_code_that_is_not_ternary_is_refused(tmp_path):
    with pytest.raises(ChatuiError, match=r"n\.weight holds values other than -1, 0 and 1"):
        read_matrix(tmp_path, [[0x93]], "bitlinear")


def save_bitnet(folder, case, *, unpacked=False, **settings):
    module = save_case(folder, case)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    spared = tuple(settings.get("modules_to_not_convert", ["lm_head"]))
    for name, linear in module.named_modules():
        if not isinstance(linear, torch.nn.Linear) or name.endswith(spared):
            continue
        if settings.get("use_rms_norm"):
            tensors[f"{name}.rms_norm.weight"] = 0.5 + torch.rand(linear.in_features, generator=generator)
        if settings.get("quantization_mode") != "online":
            mean = linear.weight.detach().abs().mean()
            levels = (linear.weight.detach() / mean).round().clamp(-1, 1)
            tensors[f"{name}.weight"] = levels if unpacked else pack_weights(levels.to(torch.int8))
            tensors[f"{name}.weight_scale"] = (mean if settings.get("linear_class") == "autobitlinear" else 1 / mean)[
                None
            ]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"quantization_config": {"quant_method": "bitnet", **settings}})


VARIANTS = {
    "bitlinear": ("bitnet", {}),
    "auto-offline": ("bitnet", {"linear_class": "autobitlinear"}),
    "auto-unpacked": ("llama", {"linear_class": "autobitlinear", "unpacked": True}),
    "auto-online": ("bitnet", {"linear_class": "autobitlinear", "quantization_mode": "online"}),
    "normed": ("llama", {"use_rms_norm": True, "rms_norm_eps": 0.1, "modules_to_not_convert": ["lm_head", "k_proj"]}),
    "fused": ("phi3", {}),
}


@pytest.mark.parametrize("kernels", ["", "torch"], ids=["c", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_those_of_transformers(variant, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("CHATUI_KERNELS", kernels)
    case, settings = VARIANTS[variant]
    save_bitnet(tmp_path, case, **settings)
    with torch.compiler.set_stance("force_eager"), closing(open_native(tmp_path, quant="int4")) as engine:
        module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        errors = []
        for seed in range(8):
            ids = random_ids(6, seed)
            engine.rewind(0)
            expected = true_logits(module, ids)
            errors.append(np.abs(engine.feed(ids, "all") - expected).max() / np.abs(expected).max())
    assert engine.info.quant == "ternary"
    # An activation that lies between two int8 values may round either way, which shows in the rest of its text.
    assert sorted(errors)[-3] < 1e-4
    assert max(errors) < 0.05


def test_a_weight_takes_two_bits(tmp_path):
    save_bitnet(tmp_path, "bitnet")
    floats = sum(
        tensor.numel()
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
        if tensor.is_floating_point() and "_scale" not in name
    )
    with closing(open_native(tmp_path, quant="auto")) as engine:
        assert engine.info.weight_bytes - 4 * floats == 2 * (64 * (64 + 32 + 32 + 64) + 3 * 64 * 96) // 4
