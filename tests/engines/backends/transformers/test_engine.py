import numpy as np
import pytest
import torch

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Notice
from chatui.engines.loader import load
from support.tiny_models import save_tiny_model

IDS = list(range(3, 33))


def opened(folder, monitor=None, **options):
    chosen = LoadOptions(**{"engine": "transformers", "device": "cpu", "threads": 1, **options})
    return load(str(folder), chosen, monitor or Monitor()).engine


@pytest.mark.parametrize(
    ("model_type", "changes", "reached"),
    [
        ("mistral", {"sliding_window": 6}, 12),
        ("gemma3_text", {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}, 12),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, 0),
        ("diffllama", {}, 12),
        ("mamba", {}, 0),
        ("openai-gpt", {}, 0),
    ],
)
def test_chunks_steps_and_going_back_match_one_forward_pass(tmp_path, model_type, changes, reached):
    module = save_tiny_model(tmp_path, model_type, **changes)
    expected = module(torch.tensor([IDS])).logits[0].detach().numpy()
    engine = opened(tmp_path)
    assert len(engine.feed(IDS[:10], "none")) == 0
    np.testing.assert_allclose(engine.feed(IDS[10:20], "all"), expected[10:20], atol=1e-4)
    np.testing.assert_allclose(engine.feed(IDS[20:21], "last"), expected[20:21], atol=1e-4)
    assert engine.rewind(21) == 21
    engine.feed([99] * 9, "none")
    assert engine.rewind(12) == reached
    np.testing.assert_allclose(engine.feed(IDS[reached:], "last"), expected[-1:], atol=1e-4)


def test_bf16_halves_the_weights_and_logits_stay_float32(tmp_path):
    save_tiny_model(tmp_path)
    narrow, wide = opened(tmp_path, bf16=True), opened(tmp_path, bf16=False)
    assert 2 * narrow.info.weight_bytes == wide.info.weight_bytes
    assert narrow.feed(IDS, "last").dtype == np.float32


def test_a_context_beyond_the_trained_one_is_lowered_with_a_notice(tmp_path):
    save_tiny_model(tmp_path)
    events = []
    info = opened(tmp_path, Monitor(events.append), context=1000).info
    assert (info.quant, info.context) == ("none", 512)
    assert sum(isinstance(event, Notice) and "chat template" not in event.text for event in events) == 1


def test_a_device_that_is_not_there_is_refused(tmp_path):
    save_tiny_model(tmp_path)
    with pytest.raises(ChatuiError, match=r"no device cuda:99.*cpu"):
        opened(tmp_path, device="cuda:99")
