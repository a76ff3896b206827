"""On the C path a mixture of experts is batch-invariant too, although a batch groups its tokens by expert."""

from contextlib import closing

import numpy as np
import pytest

from chatui.kernels.cpu import instruction_sets
from support.families import open_native, random_ids, save_case

CHUNKS = (1, 2, 3, 5, 8, 9, 30, 150)  # They add up to the whole text.
IDS = random_ids(sum(CHUNKS))


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize(
    ("case", "quant"),
    [("qwen3_moe", "none"), ("qwen3_moe", "int4"), ("qwen3_moe-mixed", "int8"), ("gemma4-experts", "int8")],
)
def test_batches_threads_and_rewinding_change_no_bit(tmp_path, monkeypatch, instruction_set, case, quant):
    monkeypatch.setenv("CHATUI_KERNELS", instruction_set)
    save_case(tmp_path / "model", case)
    with closing(open_native(tmp_path / "model", quant=quant, threads=1)) as alone:
        assert instruction_set in alone.info.kernels
        expected = np.concatenate([alone.feed([token], "last").copy() for token in IDS])
    assert np.isfinite(expected).all()

    with closing(open_native(tmp_path / "model", quant=quant, threads=5)) as threaded:
        assert np.array_equal(threaded.feed(IDS, "all"), expected)
        start = 0
        for count in CHUNKS:
            assert threaded.rewind(start) == start
            end = start + count
            assert np.array_equal(threaded.feed(IDS[start:end], "all"), expected[start:end]), (start, end)
            threaded.feed([7] * 20, "none")  # A rejected draft, which is routed to other experts.
            start = end
