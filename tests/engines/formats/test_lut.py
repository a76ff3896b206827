import json
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from chatui.engines.core.errors import ChatuiError
from chatui.engines.formats.packed import take_packed_entries
from chatui.engines.formats.safetensors import list_tensors
from support.families import open_native, random_ids, relative_error, save_case, true_logits
from support.products import c_product, torch_product
from support.tiny_models import write_json

# Bits: centroids, scale, and the weights in the byte 0xB1.
WORKED_EXAMPLES = {
    1: ([-1, 1.5], 0.5, [0.75, -0.5, 0.75, 0.75, -0.5, -0.5, -0.5, 0.75]),
    2: ([-1.5, -0.5, 0.25, 1], 2, [0.5, 2, -3, -1]),
    4: ([(index - 8) / 8 for index in range(16)], 2, [0.75, -1.75]),
    8: ([(index - 128) / 128 for index in range(256)], 2, [0.765625]),
}


@pytest.mark.parametrize("bits", WORKED_EXAMPLES)
def test_worked_examples(bits, tmp_path):
    centroids, scale, weights = WORKED_EXAMPLES[bits]
    tensors = {
        "n.weight_packed": torch.full((1, 8 * bits), 0xB1, dtype=torch.uint8),
        "n.scales": torch.tensor([[scale]], dtype=torch.bfloat16),
        "n.centroids": torch.tensor(centroids),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    write_json(tmp_path / "quantization_config.json", {"bits": bits, "block_size": 64})
    quant, entries = take_packed_entries(tmp_path, list_tensors(tmp_path / "model.safetensors"))
    matrix, each_column = entries["n.weight"].read(), np.eye(64, dtype=np.float32)

    assert (quant, matrix.bits) == (f"lut{bits}", bits)
    assert torch_product(matrix, each_column).ravel().tolist() == weights * (8 * bits)
    half_a_step = scale * np.abs(centroids).max() / 254  # The C kernels round the centroids to int8.
    assert np.abs(c_product(matrix, each_column).ravel() - weights * (8 * bits)).max() <= half_a_step * 1.001


def export_lut(folder, bits):
    """As the published models' exporter writes it, traps included. Returns the module with the same weights."""
    module = save_case(folder, "llama3", intermediate_size=128)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(bits)
    for name, linear in module.named_modules():
        if name.endswith("_proj") and name != "model.layers.1.mlp.up_proj":  # One matrix is left plain.
            rows, columns = tensors.pop(f"{name}.weight").shape
            indices = torch.randint(1 << bits, (rows, columns), generator=generator)
            centroids = (
                (torch.linspace(-1, 1, 1 << bits) + 0.3 * torch.rand(1 << bits, generator=generator) - 0.15)
                .sort()
                .values
            )
            scales = (0.1 + 0.1 * torch.rand(rows, columns // 64, generator=generator)).bfloat16()
            packed = (indices.reshape(rows, -1, 8 // bits) << torch.arange(8 - bits, -1, -bits)).sum(-1).to(torch.uint8)
            tensors |= {f"{name}.weight_packed": packed, f"{name}.scales": scales, f"{name}.centroids": centroids}
            linear.weight.data = centroids[indices] * scales.float().repeat_interleave(64, 1)
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "sym_int", "bits": bits, "block_size": 64, "centroids": [0.0] * (1 << bits)}
    write_json(folder / "quantization_config.json", settings)
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | {"vocab_size": 256})
    return module


@pytest.mark.parametrize("bits", WORKED_EXAMPLES)
def test_a_published_checkpoint_runs_packed(bits, tmp_path, monkeypatch):
    module, ids = export_lut(tmp_path, bits), [258, *random_ids(30)]
    expected = true_logits(module, ids)
    with closing(open_native(tmp_path, quant="auto")) as engine, closing(open_native(tmp_path)) as expanded:
        assert (engine.info.quant, engine.info.vocab_size) == (f"lut{bits}", 259)
        packed_weights = 2 * (64 * (64 + 32 + 32 + 64) + 3 * 64 * 128) - 64 * 128
        assert expanded.info.weight_bytes - engine.info.weight_bytes == packed_weights * (32 - bits - 0.25) / 8
        assert relative_error(engine.feed(ids, "all"), expected) < 0.06  # With int8 activations.
    monkeypatch.setenv("CHATUI_KERNELS", "torch")
    with closing(open_native(tmp_path, quant="auto")) as engine:
        assert relative_error(engine.feed(ids, "all"), expected) < 1e-4


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        (None, "without its quantization_config.json"),
        ({"bits": 3}, "bits must be 1, 2, 4 or 8"),
        ({"bits": 2}, r"needs model\.layers\.0\.mlp\.down_proj\.scales"),
        ({"bits": 4, "block_size": 7}, "block_size"),
    ],
)
def test_settings_that_do_not_fit_the_tensors(settings, fault, tmp_path):
    export_lut(tmp_path, 4)
    (tmp_path / "quantization_config.json").unlink()
    if settings:
        write_json(tmp_path / "quantization_config.json", settings)
    with pytest.raises(ChatuiError, match=fault):
        open_native(tmp_path)
