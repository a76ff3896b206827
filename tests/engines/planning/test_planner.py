from dataclasses import replace
from pathlib import Path

import pytest

from chatui.engines.bench.shapes import shape_config
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware import choose_device
from chatui.engines.models.architecture import read_architecture
from chatui.engines.models.decoder import take_inventory
from chatui.engines.planning.planner import make_plan


@pytest.mark.parametrize(
    ("free_gb", "chosen", "quant", "context", "told"),
    [
        (64, {}, "int8", 8192, []),
        (3, {}, "int8", 4096, ["4,096 tokens instead of 8,192"]),
        (1.8, {}, "int4", 2048, ["Using int4", "2,048 tokens"]),
        (3, {"context": 8192, "quant": "int8"}, "int8", 8192, []),
    ],
)
def test_context_and_precision_shrink_with_the_memory(free_gb, chosen, quant, context, told):
    model = read_architecture(shape_config("smollm2-1.7b") | {"max_position_embeddings": 131072}, Path("config.json"))
    options, notices = LoadOptions(device="cpu", **chosen), []
    device = replace(choose_device(options, Monitor()), free_bytes=int(free_gb * 1e9))
    plan = make_plan(model, take_inventory(model), device, options, Monitor(notices.append))
    assert (plan.quant, plan.context) == (quant, context)
    assert all(text in notice.text for text, notice in zip(told, notices, strict=True))
