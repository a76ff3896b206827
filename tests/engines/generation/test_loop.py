import numpy as np
import pytest

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import SamplingChanged, Token
from chatui.engines.core.messages import Control, Request
from chatui.engines.core.options import Sampling
from chatui.engines.core.progress import Progress
from support.echoing import PHRASE, EchoingEngine, steered
from support.scripted import END, ScriptedEngine, chat, generate, logits_for, scripted_model

COIN = logits_for({"a": 0.1, "b": 0})


def test_an_end_token_is_neither_shown_nor_counted():
    reply = generate(scripted_model(["Hi", 9, "more"], end_ids=(2, 9)))[-1]
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("Hi", tuple(b"Hi"), "stop")


def test_the_templates_end_of_turn_counts_though_nothing_declares_it():
    assert generate(scripted_model(["Hi", END, "more"], end_ids=()), sampling=Sampling(max_tokens=9))[-1].text == "Hi"


def test_end_tokens_can_be_ignored():
    reply = generate(scripted_model(["a", END, "bc"]), sampling=Sampling(max_tokens=3), ignore_eos=True)[-1]
    assert (reply.text, reply.token_ids, reply.context_full) == ("ab", (97, END, 98), False)


def test_a_reply_ends_though_the_prompt_is_full_of_end_tokens():
    model = scripted_model([logits_for({END: 3, "x": 2.9})])
    assert generate(model, chat(*"x" * 21), Sampling(temperature=0, repetition_penalty=1.5))[-1].token_ids == ()


@pytest.mark.parametrize("speculate", [False, True])
def test_a_reply_that_fills_the_context_is_marked(speculate):
    model = scripted_model(engine=EchoingEngine(30, context=200))
    reply = generate(model, PHRASE * 2, raw=True, speculate=speculate)[-1]
    assert (reply.finish_reason, reply.context_full) == ("length", True)
    assert len(reply.prompt_token_ids) + len(reply.token_ids) == 200


def test_a_change_of_settings_acts_on_the_next_token():
    def cool(control, count):
        if count == 30:
            control.sampling = Sampling(temperature=0)

    events = steered(scripted_model([COIN] * 60), cool, Sampling(temperature=5, seed=1))
    assert "b" in events[-1].text[:30]
    assert events[-1].text[30:] == "a" * 30
    assert [event.position for event in events if isinstance(event, SamplingChanged)] == [30]


def test_the_reported_seed_repeats_a_reply():
    model = scripted_model([COIN] * 80)
    first, other = generate(model)[-1], generate(model)[-1]
    assert generate(model, sampling=Sampling(seed=first.seed))[-1].text == first.text != other.text


def test_a_second_turn_feeds_only_its_new_tokens():
    model = scripted_model("Hello")
    first = generate(model, chat("hi"))[-1]
    model.engine.feeds.clear()
    started = generate(model, chat("hi", "Hello", "more"))[0]
    assert started.reused_tokens == len(first.prompt_token_ids) + len("Hello")
    assert model.engine.feeds[0] == list(started.prompt_token_ids[started.reused_tokens :])


def test_an_engine_that_rewinds_too_far_is_fed_the_difference():
    class Forgetful(ScriptedEngine):
        def rewind(self, length):
            return super().rewind(length // 10 * 10)

    model = scripted_model(engine=Forgetful(""))
    generate(model, chat("My code word is plum"))
    events = generate(model, chat("My code word is pear"))
    assert (events[0].reused_tokens, model.engine.ids) == (20, list(events[0].prompt_token_ids))


def test_nothing_is_reused_after_the_engine_failed():
    model = scripted_model(["a", RuntimeError("broken")], "ok")
    with pytest.raises(RuntimeError):
        generate(model)
    events = generate(model)
    assert (events[0].reused_tokens, events[-1].text) == (0, "ok")


def test_the_model_goes_on_after_nan():
    model = scripted_model(["a", logits_for({"b": np.nan})], "ok")
    with pytest.raises(ChatuiError, match="NaN"):
        generate(model)
    assert generate(model)[-1].text == "ok"


def test_stopping_during_the_prompt_ends_at_the_next_chunk():
    model, control = scripted_model("new", chunk_tokens=16), Control()
    for event in model.generate(Request(messages=chat("x" * 200)), control):
        control.cancelled |= isinstance(event, Progress) and event.done == 32
    assert (event.finish_reason, event.text, len(model.engine.ids)) == ("cancelled", "", 32)
    events = generate(model, chat("x" * 200))
    assert (events[0].reused_tokens, events[-1].text) == (32, "new")


def test_stopping_a_reply_keeps_its_text_and_none_reaches_the_next():
    def stop(control, count):
        control.cancelled = count == 3

    model = scripted_model("old words", "new")
    reply = steered(model, stop)[-1]
    assert (reply.finish_reason, reply.text, len(model.engine.feeds)) == ("cancelled", "old", 3)
    assert generate(model, chat("hi", "old", "next"))[-1].text == "new"


def test_a_new_reply_ends_an_abandoned_one():
    model = scripted_model("old", "new")
    abandoned = model.generate(Request(messages=chat("hi")))
    next(event for event in abandoned if isinstance(event, Token))
    assert generate(model)[-1].text == "new"
    assert list(abandoned) == []


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused():
    with pytest.raises(ChatuiError, match="outside the model's vocabulary"):
        generate(scripted_model(vocab_size=200))
