"""On the C path a token's logits depend on the tokens before it, and on nothing else."""

from contextlib import closing

import numpy as np
import pytest

from chatui.engines.backends.native.loader import open_engine
from chatui.engines.bench import quality
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.loader import load
from chatui.engines.sources.model_files import files_at
from chatui.kernels.cpu import instruction_sets
from support.tiny_models import save_tiny_model

SHAPES = {
    "llama": {"num_attention_heads": 6, "hidden_size": 96, "head_dim": 24, "intermediate_size": 200},
    "mistral": {"sliding_window": 150},
}


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize(("family", "quant"), [("llama", "none"), ("llama", "int4"), ("mistral", "int8")])
def test_batches_threads_and_rewinding_change_no_bit(tmp_path, monkeypatch, instruction_set, family, quant):
    monkeypatch.setenv("CHATUI_KERNELS", instruction_set)
    save_tiny_model(tmp_path / "model", family, **SHAPES[family])
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 250, 420).tolist()

    def engine(threads):
        options = LoadOptions(device="cpu", quant=quant, threads=threads)
        return closing(open_engine(files_at(tmp_path / "model"), options, Monitor()))

    with engine(1) as alone:
        expected = np.concatenate([alone.feed([token], "last").copy() for token in ids])
    assert np.isfinite(expected).all()
    with engine(5) as crowded:
        assert (crowded.feed(ids, "all") == expected).all()
        for _ in range(40):
            start = int(rng.choice([0, 120, 127, 128, 250, 255, rng.integers(400)]))
            end = min(len(ids), start + int(rng.choice([1, 2, 3, 5, 8, 9, 30, 300])))
            held = crowded.rewind(start)
            if held < start:
                crowded.feed(ids[held:start], "none")
            crowded.feed([7] * 20, "none")  # A rejected draft.
            crowded.rewind(start)
            assert (crowded.feed(ids[start:end], "last") == expected[end - 1]).all(), (start, end)


def test_int8_stays_close_to_float32_on_a_real_model(smollm_folder):
    with load(str(smollm_folder), LoadOptions(device="cpu", quant="none", bf16=False)) as full:
        ids = quality.evaluation_tokens(full.tokenizer, full.info.context)
        truth = list(quality.log_probabilities(full.engine, ids, Monitor()))
    with load(str(smollm_folder), LoadOptions(device="cpu")) as model:
        assert model.info.quant == "int8"
        found = quality.compare(truth, model.engine, ids, Monitor())
    assert found.tokens >= 1500 and 0 < found.mean_kl <= 0.008
    with load(str(smollm_folder), LoadOptions(device="cpu", quant="int4")) as model:
        # llama.cpp's Q4_0 of this model has a mean KL of 0.246 on this text.
        assert quality.compare(truth, model.engine, ids, Monitor()).mean_kl <= 0.4 * 0.246
