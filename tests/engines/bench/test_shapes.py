import numpy as np
import pytest
import torch

from chatui.engines.bench.random_weights import LAYOUTS, random_matrix
from chatui.engines.bench.shapes import random_engine, shape_config
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from support.gpus import TRITON_DEVICE

BITS = {"dense": 16, "int8": 8.5, "int4": 4.5, "lut1": 1.25, "lut2": 2.25, "lut4": 4.25, "lut8": 8.25, "ternary": 2}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_has_its_real_size_and_keeps_activations_sane(layout):
    assert random_matrix(layout, 64, 256).nbytes * 8 / (64 * 256) == BITS[layout]
    engine = random_engine("tiny", LoadOptions(device="cpu"), layout)
    assert engine.info.quant == layout.replace("dense", "none")
    assert 0.5 < engine.feed([1, 2, 3], "last").std() < 2


def test_ternary_weights_have_three_values():
    assert np.unique(random_matrix("ternary", 32, 64).codes()).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [("smollm2-135m", 134_515_008), ("smollm2-1.7b", 1_711_376_384), ("llama-3-8b", 8_030_261_248)],
)
def test_a_shape_has_the_published_number_of_parameters(shape, parameters):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        assert (
            AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape_config(shape))).num_parameters() == parameters
        )


def test_unknown_names_are_answered_with_the_known():
    with pytest.raises(ChatuiError, match="llama-3-8b"):
        random_engine("llama-9", LoadOptions())
    with pytest.raises(ChatuiError, match="lut4"):
        random_engine("tiny", LoadOptions(), "lut3")


def test_the_matrix_vector_benchmark_runs_every_layout_beside_torch():
    pytest.importorskip("triton", reason="Triton installs on Linux only")
    from chatui.engines.bench.matvec import compare, products

    rivals = list(products(32, TRITON_DEVICE, torch.float16, sm_count=8))
    lines = list(compare(rivals, lambda run: 6e-6 if run is rivals[0].run else 2e-6, rounds=1))
    assert [(line.split()[0], line.split()[-1]) for line in lines] == [
        ("torch", "1.00×"),
        *((layout, "3.00×") for layout in LAYOUTS),
    ]
