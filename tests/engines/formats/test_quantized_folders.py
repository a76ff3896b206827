"""Safetensors that other tools quantized.

Each sample is a 64 x 64 matrix as its maker wrote it: MLX 0.32, AutoAWQ 0.2.9, GPTQModel 7.7, compressed-tensors 0.21,
ModelOpt 0.49, or transformers for FP8 blocks. Its `products` are the maker's own expansion of it, times `PROBES`.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Monitor
from chatui.engines.models.checkpoints import open_checkpoint
from chatui.engines.sources.model_files import files_at
from support.families import open_native, random_ids, relative_error, save_case, true_logits

SAMPLES = Path(__file__).parent / "quantized_samples"
NAMES = sorted(path.stem for path in SAMPLES.iterdir())
PROBES = np.cos(np.arange(64 * 4) ** 2).reshape(64, 4)
MODULE = "model.layers.0.self_attn.o_proj"
AS_INT8 = [name for name in NAMES if "fp8" in name]


def sample(name):
    """Its tensors, its products and its settings."""
    path = SAMPLES / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        settings = json.loads(file.metadata()["quantization_config"])
    tensors = load_file(path)
    return tensors, tensors.pop("products").numpy(), settings


def rewrite(folder, weights, settings):
    save_file({name: tensor.contiguous().clone() for name, tensor in weights.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


def put_in(folder, modules, tensors, settings):
    weights = load_file(folder / "model.safetensors")
    for module in modules:
        del weights[f"{module}.weight"]
        weights |= {f"{module}.{part}": tensor for part, tensor in tensors.items()}
    rewrite(folder, weights, settings)


def entry_of(folder, module=MODULE):
    return open_checkpoint(files_at(folder)).entries[f"{module}.weight"]


@pytest.mark.parametrize("name", NAMES)
def test_a_matrix_stays_packed_and_holds_what_its_maker_reads(name, tmp_path):
    tensors, products, settings = sample(name)
    save_case(tmp_path, "mistral")
    put_in(tmp_path, [MODULE], tensors, settings)
    entry = entry_of(tmp_path)
    matrix = entry.read()
    # A layout's scales are float16, and int8 rounds to 1 part in 254.
    assert relative_error(matrix.expand() @ PROBES, products) < (1e-2 if name in AS_INT8 else 1e-3)
    assert matrix.nbytes == entry.packed_bytes
    codes = max(tensors.values(), key=lambda tensor: tensor.nbytes)
    assert matrix.planes.nbytes == codes.nbytes


@pytest.mark.parametrize("name", NAMES)
def test_the_model_runs_natively_and_tells_of_a_layout_that_is_not_exact(name, tmp_path):
    tensors, _, settings = sample(name)
    module, ids, notices = save_case(tmp_path, "mistral"), random_ids(12), []
    put_in(tmp_path, [MODULE], tensors, settings)
    module.get_submodule(MODULE).weight.data = torch.from_numpy(entry_of(tmp_path).read().expand())
    engine = open_native(tmp_path, Monitor(notices.append), quant="auto")
    assert relative_error(engine.feed(ids, "all"), true_logits(module, ids)) < 2e-2  # Activations are int8.
    assert any("as int8" in str(notice) for notice in notices) == (name in AS_INT8)


@pytest.mark.parametrize("name", ["awq", "mlx-4bit", "fp8-blocks", "modelopt-nvfp4", "compressed-mxfp4"])
def test_experts_that_are_stored_one_by_one_become_one_packed_stack(name, tmp_path):
    tensors, products, settings = sample(name)
    save_case(tmp_path, "qwen3_moe", moe_intermediate_size=64)
    experts = "model.layers.0.mlp.experts"
    put_in(tmp_path, [f"{experts}.{index}.down_proj" for index in range(5)], tensors, settings)
    entry = entry_of(tmp_path, f"{experts}.down_proj")
    assert entry.packed_bytes == entry.read().nbytes
    assert relative_error(entry.read().expand() @ PROBES, np.tile(products, (5, 1))) < 1e-2


def test_experts_with_act_order_each_keep_their_own(tmp_path):
    tensors, _, settings = sample(next(name for name in NAMES if name.startswith("gptq") and "act-order" in name))
    module, ids = save_case(tmp_path, "qwen3_moe", moe_intermediate_size=64), random_ids(12)
    experts = "model.layers.0.mlp.experts"
    for index in range(5):
        order = tensors["g_idx"].roll(7 * index) if index else tensors["g_idx"].sort().values
        put_in(tmp_path, [f"{experts}.{index}.up_proj"], tensors | {"g_idx": order}, settings)
    matrix = entry_of(tmp_path, f"{experts}.up_proj").read()
    assert (matrix.bits, len(np.unique(matrix.column_order, axis=0))) == (4, 5)
    module.get_submodule(experts).gate_up_proj.data[:, 64:] = torch.from_numpy(matrix.expand()).view(5, 64, 64)
    assert relative_error(open_native(tmp_path, quant="auto").feed(ids, "all"), true_logits(module, ids)) < 2e-2


def test_gpt_oss_reads_as_transformers_expands_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    module, ids = save_case(tmp_path, "gpt_oss"), random_ids(12)
    weights, generator = dict(module.state_dict()), torch.Generator().manual_seed(1)
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = weights[name].shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
        weights.pop(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    rewrite(tmp_path, weights, {"quant_method": "mxfp4"})
    assert relative_error(open_native(tmp_path).feed(ids, "all"), true_logits(module, ids)) < 1e-4
    assert open_native(tmp_path, quant="auto").info.quant == "MXFP4"


def test_mlx_moves_the_taps_and_adds_one_to_the_norms_of_a_delta_net(tmp_path):
    module, ids = save_case(tmp_path, "qwen3_5"), random_ids(12)
    weights = {}
    for name, tensor in module.state_dict().items():
        if name.endswith("conv1d.weight"):
            tensor = tensor.movedim(2, 1)
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            tensor = tensor + 1
        weights[f"language_model.{name}"] = tensor
    rewrite(tmp_path, weights, None)
    assert relative_error(open_native(tmp_path).feed(ids, "all"), true_logits(module, ids)) < 1e-4


DAMAGE = {
    "missing": lambda tensor: None,
    "empty": lambda tensor: tensor.flatten()[:0],
    "longer": lambda tensor: torch.stack([tensor.flatten()] * 5, dim=1),
    "retyped": lambda tensor: torch.zeros(tensor.shape, dtype=torch.int16),
}
OPTIONAL = ("weight_shape", "input_scale", "g_idx", "weight_zero_point")


@pytest.mark.parametrize("name", NAMES)
def test_any_damaged_tensor_gets_a_message(name, tmp_path):
    tensors, _, settings = sample(name)
    save_case(tmp_path, "mistral")
    original = (tmp_path / "model.safetensors").read_bytes()
    for part in tensors.keys() - OPTIONAL:
        for damage in DAMAGE.values():
            (tmp_path / "model.safetensors").write_bytes(original)
            changed = tensors | {part: damage(tensors[part])}
            put_in(tmp_path, [MODULE], {key: value for key, value in changed.items() if value is not None}, settings)
            with pytest.raises(ChatuiError, match="o_proj"):
                entry_of(tmp_path).read()
