"""States that cannot be cut back: recurrent layers, and caches whose RoPE depends on the text's length."""

from contextlib import closing

import numpy as np
import pytest

from chatui.engines.backends.native.paged_cache import PROMPT_TAIL
from chatui.engines.core.events import Started
from chatui.engines.core.messages import Control, Message, Request
from chatui.engines.core.options import LoadOptions, Sampling
from chatui.engines.loader import load
from support.families import open_native, random_ids, save_case

HYBRIDS = ["qwen3_5", "lfm2", "granite_hybrid"]


def reply(model, *texts):
    messages = tuple(Message(("user", "assistant")[index % 2], text) for index, text in enumerate(texts))
    request = Request(messages=messages, top_logprobs=3, ignore_eos=True)
    started, *events, _ = model.generate(request, Control(Sampling(temperature=0, max_tokens=5)))
    assert isinstance(started, Started)
    return started, [event.top_logprobs for event in events if hasattr(event, "top_logprobs")]


@pytest.mark.parametrize("case", HYBRIDS)
def test_an_edit_or_a_second_try_goes_back_only_to_the_turn_before(case, tmp_path):
    save_case(tmp_path, case, max_position_embeddings=2048)
    options, turns = (
        LoadOptions(device="cpu", template="chatml"),
        ["My code word is plum. " * 5, "Noted.", "What is it? " * 5],
    )
    with load(str(tmp_path), options) as model, load(str(tmp_path), options) as fresh:
        first, _ = reply(model, turns[0])
        second, answer = reply(model, *turns)
        again, same_answer = reply(model, *turns)
        edited, edited_answer = reply(model, *turns[:2], "Say it.")
        assert second.reused_tokens == edited.reused_tokens == len(first.prompt_token_ids) - PROMPT_TAIL
        assert again.reused_tokens == len(second.prompt_token_ids) - PROMPT_TAIL
        assert same_answer == answer
        assert edited_answer == reply(fresh, *turns[:2], "Say it.")[1]


@pytest.mark.parametrize("case", HYBRIDS)
def test_old_copies_are_thinned_out_and_recent_ones_kept(case, tmp_path):
    save_case(tmp_path, case, max_position_embeddings=2048)
    ids = random_ids(2000)
    with closing(open_native(tmp_path)) as engine:
        for start in range(0, 2000, 50):
            logits = engine.feed(ids[start : start + 50], "last").copy()
        for length in (1990, 1900, 1500, 1000):
            assert length - engine.rewind(length) <= 2 * (2000 - length) + 50
        assert np.array_equal(engine.feed(ids[engine.length :], "last"), logits)


@pytest.mark.parametrize("case", [*HYBRIDS, "phi3-longrope", "gemma4", "lfm3", "glm4_moe_lite"])
def test_a_saved_state_goes_on_and_goes_back(case, tmp_path):
    save_case(tmp_path, case)
    ids = random_ids(70)
    with closing(open_native(tmp_path)) as engine, closing(open_native(tmp_path)) as later:
        engine.feed(ids[:60], "last")
        later.sequence = later.load_state(dict(engine.save_state(engine.sequence)), ids[:60])
        expected = engine.feed(ids[60:], "last")
        assert np.array_equal(later.feed(ids[60:], "last"), expected)
        assert 60 - PROMPT_TAIL <= later.rewind(55) <= 55
        assert np.array_equal(later.feed(ids[later.length :], "last"), expected)


def test_drafted_tokens_across_the_longrope_switch_get_the_logits_of_single_steps(tmp_path):
    save_case(tmp_path, "phi3-longrope")
    ids = random_ids(38)
    with closing(open_native(tmp_path)) as engine:
        engine.feed(ids[:28], "none")
        together = engine.feed(ids[28:], "all").copy()
        engine.rewind(28)
        assert np.array_equal(np.concatenate([engine.feed([token], "last").copy() for token in ids[28:]]), together)
