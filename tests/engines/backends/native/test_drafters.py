"""The draft model, the MTP head, and drafts in recurrent models, on the real engine."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from chatui.engines.core.contract import Feed
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import Token
from chatui.engines.core.options import LoadOptions, Sampling
from chatui.engines.core.progress import Monitor
from chatui.engines.generation import speculation
from chatui.engines.generation.drafters.draft_model import CATCH_UP_TOKENS, SINK_TOKENS
from chatui.engines.loader import load
from chatui.engines.sources.catalogue.folders import add_folder
from support.families import open_native, random_ids, relative_error, save_case
from support.mtp import save_with_mtp, true_draft_logits
from support.scripted import generate
from support.step_clock import StepClock

RECURRENT = ["qwen3_5", "lfm2", "lfm3", "nemotron_h", "granite_hybrid"]


def opened(folder, notices=None, **options):
    options = LoadOptions(**{"device": "cpu", "quant": "none", "threads": 1, **options})
    return load(folder, options, Monitor(notices.append) if notices is not None else None)


def tokens(model, text="abc", count=60, temperature=0.8, **request):
    sampling = Sampling(temperature=temperature, seed=3, max_tokens=count)
    events = generate(model, text, sampling, raw=True, ignore_eos=True, top_logprobs=3, **request)
    return [event for event in events if isinstance(event, Token)]


def step(engine, sequence, ids, outputs):
    assert engine.reserve(sequence, len(ids), outputs - 1)
    return engine.step([Feed(sequence, ids, outputs)])[0].copy()


@pytest.mark.parametrize("kernels", [None, "torch"])
@pytest.mark.parametrize("case", RECURRENT)
def test_a_recurrent_model_takes_back_any_number_of_drafts(case, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("CHATUI_KERNELS", kernels or "")
    save_case(tmp_path, case, max_position_embeddings=512)
    engine, ids = open_native(tmp_path), random_ids(140)
    expected = engine.feed(ids, "all").copy()
    engine.rewind(0)
    sequence = engine.new_sequence()
    step(engine, sequence, ids[:120], 1)
    for accepted in (0, 3, 1, 4, 2, 0):  # Across the end of a page.
        start = len(sequence.ids)
        logits = step(engine, sequence, [*ids[start : start + 1 + accepted], *[7] * (4 - accepted)], 5)
        assert relative_error(logits[: accepted + 1], expected[start : start + accepted + 1]) <= (
            1e-5 if kernels else 0
        )
        engine.truncate(sequence, start + 1 + accepted)
        assert sequence.ids == ids[: start + 1 + accepted]
    engine.free(sequence)
    assert engine.cache_bytes == 0


@pytest.mark.parametrize("kernels", [None, "torch"])
@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_the_mtp_head_gives_the_logits_of_its_layer_in_transformers(case, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("CHATUI_KERNELS", kernels or "")
    module, mtp = save_with_mtp(tmp_path, case)
    engine, ids, drafts = open_native(tmp_path), random_ids(30), [5, 6]
    sequence = engine.new_sequence()
    step(engine, sequence, ids[:20], 1)
    step(engine, sequence, [*ids[20:23], 9, 9], 5)
    engine.truncate(sequence, 23)
    for length in (23, 24):
        found = [engine.predict(sequence, token, ahead).copy() for ahead, token in enumerate([ids[length], *drafts])]
        assert relative_error(np.array(found), true_draft_logits(module, mtp, ids[: length + 1], drafts)) < 1e-4
        step(engine, sequence, ids[length : length + 1], 1)


@pytest.mark.parametrize("quant", ["none", "int8", "int4"])
def test_mtp_drafts_are_checked_and_change_no_bit_of_a_reply(quant, tmp_path, monkeypatch):
    monkeypatch.setattr(speculation, "LEAST_YIELD", 0)  # A random head is seldom right.
    save_with_mtp(tmp_path, "qwen3_5", max_position_embeddings=512)
    with opened(tmp_path, quant=quant, draft="none") as model:
        expected = tokens(model, speculate=False)
        assert not model.engine.has_mtp
    with opened(tmp_path, quant=quant) as model:
        clock = StepClock(model, token_cost=0)
        assert tokens(model) == expected
        assert sum(count > 1 for count in clock.steps) > 20


def test_an_mtp_head_that_does_not_fit_is_left_out_with_a_notice(tmp_path):
    save_with_mtp(tmp_path, "qwen3_5")
    weights, notices = load_file(tmp_path / "model.safetensors"), []
    del weights["mtp.layers.0.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with opened(tmp_path, notices) as model:
        assert not model.engine.has_mtp
    assert any(
        "MTP head is not used" in str(notice) and "up_proj.weight is missing" in str(notice) for notice in notices
    )


@pytest.mark.parametrize("temperature", [0, 1.5])
@pytest.mark.parametrize("case", ["llama", "gemma3", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_always_right(case, temperature, tmp_path):
    save_case(tmp_path, case, max_position_embeddings=512)
    with opened(tmp_path, draft=str(tmp_path), quant="int4") as model:
        expected = tokens(model, count=150, temperature=temperature, speculate=False)
        clock = StepClock(model, token_cost=0)
        model._draft_sources = model._draft_sources[1:]
        assert tokens(model, count=150, temperature=temperature) == expected
        assert sum(clock.steps[1:]) == 149 and len(clock.steps) < 40
        assert model._draft_engine.cache_bytes == 0


def test_a_draft_model_reads_only_the_end_of_a_long_chat_and_may_pad_its_vocabulary_otherwise(tmp_path):
    save_case(tmp_path / "large", "llama", max_position_embeddings=4096)
    save_case(tmp_path / "small", "qwen3", vocab_size=400)
    with opened(tmp_path / "large", draft=str(tmp_path / "small")) as model:
        text, read = "".join(map(chr, np.random.default_rng(0).integers(97, 123, 3000))), []
        expected = tokens(model, text, speculate=False)
        StepClock(model).charge(model._draft_engine, 0.01, 0, read)
        assert tokens(model, text) == expected
        assert read[0] == CATCH_UP_TOKENS + SINK_TOKENS


def test_a_draft_model_that_cannot_serve_is_refused_with_the_cause(tmp_path, monkeypatch):
    save_case(tmp_path / "large", "llama")
    save_case(tmp_path / "other", "llama")
    tokenizer = tmp_path / "other" / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"e": 101', '"e": 102').replace('"f": 102', '"f": 101'))
    with pytest.raises(ChatuiError, match=r"Cannot draft with .*other\. It has another tokenizer.*--draft none"):
        opened(tmp_path / "large", draft=str(tmp_path / "other"))
    with pytest.raises(ChatuiError, match=r"Cannot draft with .*absent"):
        opened(tmp_path / "large", draft=str(tmp_path / "absent"))


def test_auto_takes_a_much_smaller_model_with_the_same_tokenizer_or_says_that_there_is_none(tmp_path):
    add_folder(tmp_path)
    save_case(tmp_path / "large", "llama", num_hidden_layers=12, intermediate_size=512)
    for saved, words in ((None, "no draft model"), ("small", "Drafting with")):
        if saved:
            save_case(tmp_path / saved, "llama", num_hidden_layers=1)
        notices = []
        with opened(tmp_path / "large", notices, draft="auto") as model:
            assert (model._draft_engine is not None) == bool(saved)
        assert any(words in str(notice) for notice in notices)
