"""What only a real CUDA GPU can show. The kernels' and models' other tests also run on one when it is here."""

import numpy as np
import pytest
import torch

from chatui.engines.bench.random_weights import LAYOUTS
from chatui.engines.bench.shapes import random_engine
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.doctor.checks import check_device, devices_to_check
from chatui.engines.hardware.cuda import visible_gpus

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ON_GPU = LoadOptions(device="cuda:0", context=256)


def test_the_driver_and_torch_agree_on_the_gpus():
    by_torch = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    expected = [(each.name, (each.major, each.minor), each.total_memory) for each in by_torch]
    assert [(gpu.name, gpu.capability, gpu.total_bytes) for gpu in visible_gpus()] == expected


def test_doctor_finds_nothing():
    (device,) = devices_to_check("cuda:0", Monitor())
    assert [outcome for outcome in check_device(device, Monitor()) if not outcome.passed] == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_graph_gives_what_single_launches_give(layout):
    engine = random_engine("tiny", ON_GPU, layout)
    assert engine.info.kernels == "triton" and engine.ops.capture is not None
    replayed = [engine.feed([token], "last").copy() for token in range(70)]
    engine.rewind(0)
    engine.ops.capture = None
    engine._forward._decode.drop_graphs()
    np.testing.assert_array_equal([engine.feed([token], "last").copy() for token in range(70)], replayed)


def test_closing_and_running_out_both_give_the_memory_back():
    random_engine("tiny", ON_GPU).close()  # cuBLAS keeps a workspace from its first use on.
    before = torch.cuda.memory_allocated(0)
    random_engine("smollm2-135m", ON_GPU).close()
    assert torch.cuda.memory_allocated(0) - before < 1 << 20
    torch.cuda.set_per_process_memory_fraction((before + 1e8) / visible_gpus()[0].total_bytes, 0)
    try:
        with pytest.raises(ChatuiError, match="not enough memory on cuda:0"):
            random_engine("smollm2-360m", ON_GPU)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 0)
    assert torch.cuda.memory_allocated(0) - before < 1 << 20
