import json
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from chatui.app.cli import main
from chatui.engines.bench.quantized_export import quantize
from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.formats import safetensors
from chatui.engines.quantization.checkpoint_writer import Lut
from chatui.engines.quantization.kmeans import fit_lut
from support.families import open_native, random_ids, relative_error, save_case, true_logits
from support.loaded import loaded
from support.tiny_models import write_json

SAMPLES = Path(__file__).with_name("version_1")
IDS = random_ids(30)


@pytest.fixture
def chatui(capfd):
    def call(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exited:
            main(["quantize", *map(str, arguments)])
        return exited.value.code, *capfd.readouterr()

    return call


def logits_of(path, quant="auto"):
    with closing(open_native(path, quant=quant)) as engine:
        return engine.feed(IDS, "all").copy()


# The centroids that Max (1960) gives for a normal distribution.
@pytest.mark.parametrize(("bits", "best"), [(1, [-0.7979, 0.7979]), (2, [-1.510, -0.4528, 0.4528, 1.510])])
def test_k_means_finds_the_known_optimum(bits, best):
    weights = np.random.default_rng(0).normal(0, 0.02, (512, 1024)).astype(np.float32)
    assert fit_lut(weights, bits, "rms").centroids == pytest.approx(best, abs=0.02)


@pytest.mark.parametrize("value", [0, 3])
def test_k_means_takes_a_matrix_of_one_value(value):
    fitted = fit_lut(np.full((2, 64), value, np.float32), 8, "absmax")
    assert set(fitted.centroids[fitted.packed].ravel()) == {value / 3}


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_lut_checkpoints_are_written_in_the_published_format(bits, chatui, tmp_path):
    module = save_case(tmp_path / "model", "llama3", intermediate_size=128)
    status, out, err = chatui(tmp_path / "model", "-o", tmp_path / "lut", "--format", "lut", "--bits", bits)
    assert (status, "must have been trained for it" in err) == (0, bits <= 2)
    assert (float(re.search(r"KL divergence is ([\d.]+)", out)[1]) < 0.01) == (bits == 8)
    settings = json.loads((tmp_path / "lut" / "quantization_config.json").read_text())
    assert (settings["bits"], settings["block_size"], settings["num_centroids"]) == (bits, 64, 1 << bits)

    tensors = load_file(tmp_path / "lut" / "model.safetensors")
    for name, weight in module.named_parameters():
        if "_proj" not in name:
            weight.data = tensors[name].float()
            continue
        packed, scales, centroids = (
            tensors[name.replace("weight", part)] for part in ("weight_packed", "scales", "centroids")
        )
        assert (packed.dtype, scales.dtype, centroids.dtype) == (torch.uint8, torch.bfloat16, torch.float32)
        blocks = weight.detach().abs().unflatten(1, (-1, 64))
        assert torch.allclose(scales.float(), blocks.mean(-1) if bits <= 2 else blocks.amax(-1), rtol=2**-8)
        indices = (packed[..., None].long() >> torch.arange(8 - bits, -1, -bits) & (1 << bits) - 1).flatten(1)
        scales = scales.float().repeat_interleave(64, 1)
        assert torch.equal(indices, torch.bucketize(weight.detach() / scales, (centroids[1:] + centroids[:-1]) / 2))
        weight.data = centroids[indices] * scales
    assert relative_error(logits_of(tmp_path / "lut", "none"), true_logits(module, IDS)) < 1e-4


@pytest.mark.parametrize("quant", ["int4", "int8"])
@pytest.mark.parametrize(
    "case",
    [
        "llama",
        "phi3",
        "qwen3_moe",
        "gemma4-experts",
        "qwen3_5",
        "lfm2",
        "qwen3_next",
        "gpt_oss",
        "glm4_moe_lite",
        "granite_hybrid",
        "nemotron_h-latent",
        "lfm3",
    ],
)
def test_our_formats_hold_what_a_load_would_quantize(case, quant, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors, "SHARD_BYTES", 30_000)
    module = save_case(tmp_path / "model", case)
    module.bfloat16().save_pretrained(tmp_path / "model")
    outcome = quantize(str(tmp_path / "model"), tmp_path / quant, quant, LoadOptions(threads=1), Monitor())
    assert outcome.written_bytes < 0.7 * outcome.source_bytes
    assert (tmp_path / quant / "model.safetensors.index.json").exists()
    assert np.array_equal(logits_of(tmp_path / quant), logits_of(tmp_path / "model", quant))


def test_a_trainers_checkpoint_takes_the_tokenizer_from_its_parent(chatui, tmp_path):
    save_case(tmp_path / "run" / "checkpoint-5", "qwen3_moe")
    (tmp_path / "run" / "checkpoint-5" / "tokenizer.json").rename(tmp_path / "run" / "tokenizer.json")
    (tmp_path / "my models é").mkdir()
    status, _, err = chatui(tmp_path / "run" / "checkpoint-5", "-o", tmp_path / "my models é", "--bits", 4)
    assert (status, "2 matrices stay in 16 bits" in err) == (0, True)
    with loaded(tmp_path / "my models é") as model:
        assert (model.info.quant, model.tokenizer.encode("Hi")) == ("lut4", list(b"Hi"))


def test_nothing_is_overwritten_and_nothing_half_written_is_left(chatui, tmp_path):
    model, output = tmp_path / "model", tmp_path / "out" / "lut"
    save_case(model, "llama")
    before = {path: path.read_bytes() for path in model.iterdir()}
    assert chatui(model, "-o", model)[::2] == (
        1,
        f"chatui: {model} exists and is not an empty folder. Name a new one with -o.\n",
    )
    assert "Cannot write" in chatui(model, "-o", model / "config.json" / "x")[2]
    assert chatui(model, "-o", output, "--format", "int8", "--bits", 2)[0] == 2
    monitor = Monitor(lambda event: getattr(event, "done", 0) == 3 and monitor.cancel())
    with pytest.raises(Cancelled):
        quantize(str(model), output, Lut(4, "absmax"), LoadOptions(), monitor)
    assert list(output.parent.iterdir()) == []
    assert before == {path: path.read_bytes() for path in model.iterdir()}
    assert "already quantized (int4)" in chatui(SAMPLES / "int4", "-o", output)[2]


@pytest.mark.parametrize(("version", "quant"), [(1, "int4"), (1, "lut2"), (2, "int4")])
def test_every_version_still_opens(version, quant):
    """The expected logits came from transformers, run on the same weights expanded to floats."""
    samples = SAMPLES.with_name(f"version_{version}")
    expected = json.loads((samples / "expected.json").read_text())
    with loaded(samples / quant) as model, loaded(samples / quant, quant="none", bf16=False) as expanded:
        assert model.info.quant == quant
        for engine, tolerance in ((model.engine, 0.05), (expanded.engine, 1e-4)):
            found = engine.feed(model.tokenizer.encode(expected["text"]), "last")[0, :16]
            assert relative_error(found, np.array(expected[quant])) < tolerance


def test_a_newer_version_is_refused(tmp_path):
    for path in (SAMPLES / "int4").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    write_json(tmp_path / "quantization_config.json", {"quant_method": "chatui", "version": 3})
    with pytest.raises(ChatuiError, match=r"version 3 of chatui's format\. Upgrade"):
        loaded(tmp_path)
