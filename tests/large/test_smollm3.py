"""SmolLM3-3B, a real reasoning model. `make test-smollm3` runs these: they download 6 GB and need 16 GB of memory."""

import gc
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from chatui.engines import Control, LoadOptions, Message, Request, Sampling, load
from chatui.engines.text import clock
from chatui.engines.worker import load_model
from support import app_driver
from support.app_driver import chat_app
from support.families import relative_error
from support.scripted import chat, generate

NAME = "HuggingFaceTB/SmolLM3-3B"
pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def set_day(monkeypatch):
    """The prompt holds the date, so the seed alone would not repeat a reply."""

    def set_day(day):
        monkeypatch.setattr(clock, "datetime", SimpleNamespace(now=lambda: datetime(2026, 3, day)))

    set_day(1)
    return set_day


@pytest.fixture(scope="module")
def reference_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


@pytest.mark.parametrize(
    ("turns", "thinking"),
    [
        ([("user", "Hi é🙂  42")], None),
        ([("user", "2+3?"), ("assistant", "5"), ("user", "More")], False),
        ([("user", "2+3?"), ("assistant", "<think>\nAdd them.\n</think>\n\n5"), ("user", "More")], True),
        ([("system", "Put calls in <tool_call></tool_call>, after <think>."), ("user", "Go")], None),
        ([("system", "/no_think"), ("user", "Go")], None),
    ],
)
def test_prompt_ids_are_those_of_transformers(turns, thinking, reference_tokenizer, cache_dir):
    def as_message(role, text):
        thought, _, answer = text.removeprefix("<think>\n").rpartition("\n</think>\n\n")
        return Message(role, answer, thought)

    switch = {} if thinking is None else {"enable_thinking": thinking}
    plain = [{"role": role, "content": text} for role, text in turns]
    expected = reference_tokenizer.apply_chat_template(plain, add_generation_prompt=True, **switch)["input_ids"]
    with load(NAME, LoadOptions(device="cpu", cache_dir=cache_dir)) as model:
        assert (
            list(model.prompt(Request(messages=[as_message(*turn) for turn in turns], thinking=thinking)).ids)
            == expected
        )


def test_float32_logits_and_greedy_tokens_are_those_of_transformers():
    with load(NAME, LoadOptions(device="cpu", quant="none", bf16=False, context=1024)) as model:
        assert model.info.engine == "native"
        request, control = Request(messages=chat("What is 17*3*2?")), Control(Sampling(temperature=0, max_tokens=64))
        *_, reply = model.generate(request, control)
        ids = [*reply.prompt_token_ids, *reply.token_ids]
        model.engine.feed(ids[:-9], "none")
        logits = model.engine.feed(ids[-9:-1], "all").copy()
    del model
    gc.collect()
    module = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    with torch.inference_mode():
        expected = module(torch.tensor([ids[:-1]]), logits_to_keep=64).logits[0].numpy()
    assert relative_error(logits, expected[-8:]) < 1e-4
    assert reply.token_ids == tuple(np.argmax(expected, axis=1))


def test_a_chat_through_the_python_api_reasons_in_its_second_turn(cache_dir, set_day):
    sampling = Sampling(temperature=0.6, top_p=0.95, seed=1, max_tokens=1500)
    with load(NAME, LoadOptions(device="cpu", cache_dir=cache_dir)) as model:
        first = generate(model, "What is 2+3? Be brief.", sampling)[-1]
        messages = (
            *chat("What is 2+3? Be brief."),
            Message("assistant", first.text, first.reasoning),
            *chat("Multiply that result by 4."),
        )
        started, *_, second = generate(model, messages, sampling)
    assert first.reasoning and second.reasoning
    assert "20" in second.text
    assert started.reused_tokens == len(first.prompt_token_ids) + len(first.token_ids)


async def test_the_app_over_several_turns_and_a_restart_on_the_next_day(cache_dir, monkeypatch, set_day):
    monkeypatch.setattr(app_driver, "PATIENCE_S", 900)
    flags = {"device": "cpu", "cache_dir": cache_dir, "seed": 1, "max_tokens": 1500, "context": 4096}

    async def turn(app, text, *, end_early=False):
        """Answers with the number of prompt tokens that had to be read."""
        read, step = [], app.engine.step
        with monkeypatch.context() as patch:
            patch.setattr(app.engine, "step", lambda feeds: read.extend(feeds) or step(feeds))
            await app.send(text)
            if end_early:
                await app.until(lambda: len(app.last.reasoning) > 40)
                await app.press("f8")
            await app.idle()
        last = next(number for number, feed in enumerate(read) if feed.outputs)
        return sum(len(feed.ids) for feed in read[: last + 1])

    async with chat_app(model=NAME, loader=load_model, flags=flags) as app:
        assert await turn(app, "What is 2+3? Be brief.") > 200
        assert app.last.reasoning
        assert await turn(app, "Multiply that result by 4.", end_early=True) < 20
        assert 0 < app.last.generation.reasoning_tokens < 60
        assert "20" in app.last.content
        assert await turn(app, "Add 1 to your last result.") < 20
        assert app.last.reasoning
        assert "21" in app.last.content

    set_day(2)
    async with chat_app(model=NAME, loader=load_model, flags=flags) as app:
        await app.press("ctrl+o", "enter")
        assert await turn(app, "Subtract 6 from your last result.") < 20
        assert app.last.reasoning
        assert "15" in app.last.content
        await app.say("/set thinking off")
        await turn(app, "And times 2?")
        assert (app.last.reasoning, "think>" in app.last.content) == ("", False)
        assert await turn(app, "And plus 3?") < 25
        await app.say("/set thinking on")
        await turn(app, "And plus 7?")
        assert app.last.reasoning
        assert app.last.content
