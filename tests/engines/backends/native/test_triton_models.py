"""Whole models through the Triton operations, against transformers."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton", reason="Triton installs on Linux only")

from chatui.engines.bench.shapes import random_engine
from chatui.engines.core.contract import Feed
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.kernels.cuda.launch import Launch
from chatui.kernels.ops import Chunk
from support.families import CASES, open_native, random_ids, relative_error, save_case, true_logits
from support.gpus import EMULATING, INTERPRETING, fake_gpu, pretend_gpus, quiet_interpreter

pytestmark = quiet_interpreter
interpreter_only = pytest.mark.skipif(not INTERPRETING, reason="stands in for a GPU, and one is here")
# Between them they use every operation. Fewer layers keep the interpreter quick.
QUICK_CASES = {
    "gpt_oss": {},
    "glm4_moe_lite": {},
    "granite_hybrid-dense": {},
    "qwen3_moe": {"num_hidden_layers": 1},
    "qwen3_5": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "gemma3": {"num_hidden_layers": 1},
}


@pytest.fixture(autouse=True)
def triton_kernels(monkeypatch):
    if INTERPRETING:
        monkeypatch.setenv("CHATUI_KERNELS", "triton")
    elif EMULATING:
        pretend_gpus(monkeypatch, fake_gpu())
        monkeypatch.setattr("chatui.engines.backends.native.builder._warm_up", lambda *arguments: None)


@pytest.mark.parametrize("case", QUICK_CASES if INTERPRETING else CASES)
def test_prefill_decode_and_drafts_give_the_logits_of_transformers(case, tmp_path):
    ids = random_ids(20)
    expected = true_logits(save_case(tmp_path, case, **QUICK_CASES.get(case, {})), ids)
    engine = open_native(tmp_path, device="cpu" if INTERPRETING else "cuda:0")
    found = [engine.feed(ids[:17], "last").copy(), engine.feed(ids[17:18], "last").copy(), engine.feed(ids[18:], "all")]
    assert engine.info.kernels == "triton"
    assert relative_error(np.concatenate(found), expected[16:]) < 1e-4


@pytest.mark.parametrize("case", QUICK_CASES)
def test_sequences_that_share_steps_give_the_logits_of_transformers(case, tmp_path):
    first, second = random_ids(6), random_ids(30)[-19:]
    branch = [*first[:4], 7, 8]
    model = save_case(tmp_path, case, **QUICK_CASES[case])
    engine = open_native(tmp_path, device="cpu" if INTERPRETING else "cuda:0")
    found = {}

    def step(*feeds):
        assert all(engine.reserve(sequence, len(ids)) for sequence, ids in feeds)
        logits = engine.step([Feed(sequence, ids, 1) for sequence, ids in feeds])
        found.update({tuple(sequence.ids): row.copy() for (sequence, _), row in zip(feeds, logits, strict=True)})

    one, two = engine.new_sequence(), engine.new_sequence()
    step((one, first[:4]))
    three = engine.fork(one, 4)
    step((one, first[4:5]), (two, second[:18]), (three, branch[4:5]))
    step((three, branch[5:]), (two, second[18:]), (one, first[5:6]))
    assert len(found) == 7
    for ids, row in found.items():
        assert relative_error(row, true_logits(model, list(ids))[-1:]) < 1e-4


@interpreter_only
def test_a_graph_captured_at_the_first_token_serves_for_the_next(tmp_path):
    ids = random_ids(3)
    expected = true_logits(save_case(tmp_path, "llama3", num_hidden_layers=1), ids)
    engine, captured = open_native(tmp_path), []

    def capture(actions):
        captured.append([(launch.kernel[launch.grid], launch.arguments, launch.constants) for launch in actions])
        return lambda: [kernel(*arguments, **constants) for kernel, arguments, constants in captured[0]]

    engine.ops.capture = capture
    found = np.concatenate([engine.feed([token], "last").copy() for token in ids])
    assert len(captured) == 1
    assert relative_error(found, expected) < 1e-4


def described(value):
    if isinstance(value, tuple):
        return tuple(map(described, value))
    return (value.data_ptr(), value.dtype) if isinstance(value, torch.Tensor) else value


class TorchCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


@interpreter_only
@pytest.mark.parametrize(
    "case", ["gemma4-experts", "gemma4", "qwen3_5", "lfm2", "bitnet", "gpt_oss", "glm4_moe_lite", "nemotron_h-latent"]
)
def test_a_decode_step_reads_nothing_back_and_is_the_same_for_every_token(case, tmp_path, monkeypatch):
    save_case(tmp_path, case)
    engine = open_native(tmp_path, quant="int8")
    monkeypatch.setattr(Launch, "__call__", lambda launch: None)
    assert engine.reserve(engine.sequence, 132)
    tables = dict(engine.sequence.tables)
    step, plans = engine._forward._decode, []
    for token, position in ((5, 0), (77, 1), (200, 131)):
        engine.ops.set_tokens([token])
        with TorchCalls() as calls:
            step.run([Chunk(1, position, tables)])
            actions = list(step.actions(1))
        assert [name for name in calls.names if name not in ("lift_fresh", "slice", "alias")] == ["copy_"]
        assert all(type(action) is Launch for action in actions)
        plans.append([(each.kernel, each.grid, described(each.arguments), each.constants) for each in actions])
    assert plans[0] == plans[1] == plans[2]


def decode_launches(layout):
    engine = random_engine("tiny", LoadOptions(device="cpu"), layout)
    assert engine.reserve(engine.sequence, 1)
    return [launch.kernel.fn.__name__.removesuffix("_kernel") for launch in engine._forward._decode.actions(1)]


@interpreter_only
def test_a_llama_layer_takes_ten_launches_and_int4_rotates_each_input_once():
    names = decode_launches("int8")
    layer = [
        "norm",
        "matvec",
        "rotate_and_store",
        "attend",
        "merge",
        "matvec",
        "norm",
        "matvec",
        "elementwise",
        "matvec",
    ]
    assert names == ["embed", *layer, *layer, "norm", "matvec"]
    assert Counter(decode_launches("int4")) - Counter(names) == {"hadamard": 2 * 4}


@interpreter_only
def test_a_failed_capture_is_told_once_and_the_steps_go_on(monkeypatch):
    notices, launches = [], []
    engine = random_engine("tiny", LoadOptions(device="cpu"), "int4", Monitor(notices.append))
    monkeypatch.setattr(Launch, "__call__", lambda launch: launches.append(launch))

    def capture(actions):
        raise RuntimeError("operation not permitted when stream is capturing\nmore")

    engine.ops.capture = capture
    for ids in ([1], [2], [3, 4]):
        launches.clear()
        engine.feed(ids, "all")
        assert len(launches) >= 23
    (text,) = [notice.text for notice in notices if hasattr(notice, "text")]
    assert "could not be captured (operation not permitted when stream is capturing)" in text
