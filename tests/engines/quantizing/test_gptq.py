from pathlib import Path

import numpy as np
import pytest

from chatui.engines.bench.shapes import shape_config
from chatui.engines.core.progress import Monitor
from chatui.engines.models.architecture import read_architecture
from chatui.engines.models.decoder import EMBEDDING, record_shapes
from chatui.engines.quantization.bit_widths import bit_widths, share_read
from chatui.engines.quantization.gptq import Gptq, uncalibrated
from chatui.kernels import cpu
from chatui.kernels.cpu.gptq import fit_affine
from chatui.kernels.cpu.runtime import Runtime
from chatui.kernels.layouts import Dense, to_bfloat16
from chatui.kernels.reference import gptq as reference
from chatui.kernels.selftest.fixtures import normal
from support.families import case_config, open_native, random_ids, relative_error, save_case

GPTQ = Gptq(2, Monitor())


def correlated_inputs(rng, columns):
    mixing = normal(rng, 40, columns) * np.exp(normal(rng, columns))
    return normal(rng, 2, 600, 40) @ mixing + normal(rng, 2, 600, columns)


@pytest.mark.parametrize("columns", [100, 1100, 1088])
def test_calibrated_int4_beats_a_blind_fit_on_unseen_inputs(columns):
    rng = np.random.default_rng(0)
    (seen, unseen), weights = correlated_inputs(rng, columns), normal(rng, 50, columns)

    def error(hessian):
        return np.square(unseen @ (GPTQ.fit(Dense(weights), hessian, 4, 64).expand() - weights).T).mean()

    blind = error(uncalibrated(columns))
    assert blind < 0.01 * np.square(unseen @ weights.T).mean()
    assert error(GPTQ.hessian_of(seen)) < 0.5 * blind


def test_int4_copes_with_constant_weights_and_silent_inputs():
    weights = np.array([[0.0] * 64, [0.5] * 64], np.float32)
    fitted = GPTQ.fit(Dense(weights), GPTQ.hessian_of(np.zeros((9, 64), np.float32)), 4, 64)
    np.testing.assert_allclose(fitted.expand(), weights, atol=0.01)
    assert not fitted.expand()[0].any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_its_scale(value):
    weights = np.ones((2, 64), np.float32)
    weights[1, 5] = value
    assert np.isfinite(GPTQ.fit(Dense(weights), uncalibrated(64), 4, 64).scales()).tolist() == [[True], [False]]


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets())
@pytest.mark.parametrize(("bits", "group", "columns"), [(4, 64, 640), (5, 64, 100), (6, 64, 96), (4, 32, 192)])
def test_the_c_kernel_rounds_as_the_reference_does(instruction_set, bits, group, columns):
    rng = np.random.default_rng(0)
    blocks, rotation = GPTQ.hessian_of(correlated_inputs(rng, columns)[0])
    arguments = Dense(to_bfloat16(normal(rng, 45, columns))), blocks, bits, group, rotation
    found, expected = fit_affine(Runtime(3, instruction_set), *arguments), reference.fit_affine(*arguments)
    # A last bit may tip one rounding, which then changes the rest of its row.
    assert (found.expand() == expected.expand()).all(axis=1).mean() > 0.8


def test_the_threads_change_no_weight_and_neither_does_a_missing_compiler_change_many(tmp_path, monkeypatch):
    save_case(tmp_path / "model", "llama")

    def logits(name, **options):
        engine = open_native(tmp_path / "model", cache_dir=str(tmp_path / name), **options)
        return engine.feed(random_ids(20), "all").copy()

    exact, alone = logits("exact"), logits("one", quant="int4")
    assert np.array_equal(logits("three", quant="int4", threads=3), alone)
    monkeypatch.setenv("CHATUI_KERNELS", "torch")
    monkeypatch.setattr("chatui.engines.quantization.gptq.instruction_sets", tuple)
    assert relative_error(logits("numpy", quant="int4"), exact) < 1.5 * relative_error(alone, exact)


@pytest.mark.parametrize("name", ["smollm2-1.7b", "llama-3-8b", "qwen3_5_moe"])
def test_mixed_widths_take_no_more_than_uniform_ones_in_all_or_for_a_token(name):
    config = case_config(name).to_dict() if "_" in name else shape_config(name)
    arch = read_architecture(config, Path())
    shapes = record_shapes(arch).matrices

    def bits(can_mix, share):
        widths = bit_widths(arch, shapes, "int4", can_mix)
        return sum(np.prod(shapes[name]) * width.bits_per_weight * share(name) for name, width in widths.items())

    for share in (lambda name: 1, lambda name: share_read(arch, name)):
        assert 0.9 * bits(False, share) < bits(True, share) <= bits(False, share)


def test_the_spare_bits_go_to_values_and_to_the_last_mlp():
    arch = read_architecture(shape_config("llama-3-8b"), Path())
    widths = bit_widths(arch, record_shapes(arch).matrices, "int4")
    names = "16.self_attn.v_proj", "31.mlp.down_proj", "3.mlp.gate_proj"
    assert [widths[f"model.layers.{name}.weight"].bits for name in names] == [6, 6, 4]
    assert widths[EMBEDDING].bits == 6
