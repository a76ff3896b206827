"""Who gets the tokens of a step and the memory for them, on an engine that plays scripts."""

import pytest

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import Reply, Token
from chatui.engines.core.messages import Control, Request, Submission
from chatui.engines.core.model import Ability
from chatui.engines.core.options import Sampling
from chatui.engines.core.progress import Progress
from chatui.engines.generation.prefix_cache import MAX_FINISHED
from chatui.engines.generation.scheduler import MIN_MIXED_PROMPT_TOKENS
from support.scripted import chat, generate, logits_for, scripted_model


def raw(text, **details):
    return Request(messages=chat(text), raw=True, **details)


def last_events(model, requests):
    last = dict(model.generate_many(requests))
    return [last[index] for index in sorted(last)]


def test_replies_share_their_steps():
    model = scripted_model("one", "two", "three", parallel=4)
    assert Ability.BATCH in model.abilities
    assert [reply.text for reply in last_events(model, map(raw, "ABC"))] == ["one", "two", "three"]
    assert [len(step) for step in model.engine.steps] == [3, 3, 3, 3, 1, 1]


def test_a_request_is_read_only_when_there_is_room_for_it():
    model, taken = scripted_model("abc", parallel=2), []
    requests = (taken.append(text) or raw(text) for text in "ABCDE")
    for index, _ in model.generate_many(requests):
        assert len(taken) <= index // 2 * 2 + 2
    assert len(taken) == 5 and max(map(len, model.engine.steps)) == 2


def test_requests_queue_on_an_engine_that_cannot_batch():
    model = scripted_model("one", "two")
    events = list(model.generate_many(map(raw, "AB")))
    assert Ability.BATCH not in model.abilities
    assert [index for index, _ in events] == sorted(index for index, _ in events)
    assert [event.text for _, event in events if isinstance(event, Reply)] == ["one", "two"]


def test_a_long_prompt_is_read_in_small_chunks_beside_a_reply():
    model = scripted_model("x" * 30, "y", parallel=2, chunk_tokens=64)
    last_events(model, [raw("A"), raw("B" * 1000)])
    beside = [step for step in model.engine.steps if [ord("x")] in step]
    assert beside == model.engine.steps[1:31]
    assert all(step[1] == [ord("B")] * MIN_MIXED_PROMPT_TOKENS for step in beside)
    assert len(model.engine.steps[31][0]) == 64


def test_a_short_prompt_overtakes_a_long_one_without_starving_it():
    model = scripted_model("x", parallel=2, chunk_tokens=64)
    last_events(model, [raw("A" * 1000), raw("B" * 50)])
    assert [[len(ids) for ids in step] for step in model.engine.steps[:2]] == [[32, 32], [46, 18]]


def test_each_reply_has_its_own_live_sampling():
    either = logits_for({"a": 0, "b": -0.01})
    model = scripted_model([either] * 40, parallel=2)
    controls = [Control(Sampling(temperature=0, seed=1)) for _ in range(2)]
    texts = ["", ""]
    for index, event in model.generate_many(zip(map(raw, "AB"), controls, strict=True)):
        if isinstance(event, Token):
            texts[index] += event.text
            if len(texts[1]) == 10:
                controls[1].sampling = Sampling(temperature=1, seed=1)
    assert texts[0] == "a" * 40
    assert texts[1].startswith("a" * 10) and "b" in texts[1]


def test_a_stopped_reply_leaves_and_a_new_one_joins():
    model = scripted_model("x" * 20, "y" * 20, "z", parallel=2)
    submissions = [Submission(raw(text), Control(Sampling())) for text in "ABC"]
    waiting, ended = list(submissions), []
    for submission, event in model.generate_from(lambda: waiting.pop(0) if waiting else None):
        if submission is submissions[1] and isinstance(event, Token):
            submission.control.cancelled = True
        if isinstance(event, Reply):
            ended.append((event.text, event.finish_reason))
    assert ended == [("y", "cancelled"), ("z", "stop"), ("x" * 20, "stop")]


def test_a_follower_reads_the_prompt_itself_when_its_leader_is_stopped():
    model = scripted_model("x", parallel=2, chunk_tokens=64)
    leader, replies = Control(Sampling()), {}
    for index, event in model.generate_many([(raw("A" * 500), leader), raw("A" * 500)]):
        leader.cancelled = len(model.engine.steps) >= 2
        replies[index] = event
    assert (replies[0].finish_reason, replies[1].text) == ("cancelled", "x")
    assert sum(len(ids) for step in model.engine.steps for ids in step) == 500 + 1


@pytest.mark.parametrize("bad", ["hi", (raw("B"), None), raw("B", resume_ids=(9999,)), raw("B" * 5000)])
def test_a_bad_request_fails_alone(bad):
    first, failed, last = last_events(scripted_model("x", parallel=2), [raw("A"), bad, raw("C")])
    assert isinstance(failed, ChatuiError)
    assert first.text == last.text == "x"


def test_requests_must_be_iterable():
    with pytest.raises(ChatuiError, match="a list of requests"):
        scripted_model(parallel=2).generate_many(raw("A"))


def test_a_failed_step_ends_its_replies_with_their_text_and_the_model_goes_on():
    model = scripted_model(["ab", ChatuiError("The GPU fell over.")], "cdef", "again", parallel=2)
    errors = last_events(model, map(raw, "AB"))
    assert [(str(error), error.reply.text) for error in errors] == [
        ("The GPU fell over.", text) for text in ("ab", "cd")
    ]
    assert not model.engine.sequences
    assert generate(model)[-1].text == "again"


def test_a_request_waits_for_memory_and_says_so():
    model = scripted_model("x" * 20, parallel=2, room=150)
    events = list(model.generate_many([raw("A" * 100), raw("B" * 100)]))
    waits = {index for index, event in events if event == Progress("Waiting for memory")}
    assert waits == {1}
    assert [event.text for _, event in events if isinstance(event, Reply)] == ["x" * 20] * 2


def test_generate_ends_the_replies_of_generate_many():
    model = scripted_model("x" * 20, "y" * 20, "z", parallel=2)
    events = model.generate_many(map(raw, "ABC"))
    while not isinstance(next(events)[1], Token):
        pass
    assert generate(model)[-1].text == "z"
    assert list(events) == []


def test_the_prefix_cache_keeps_recent_prompts_within_its_budget():
    model = scripted_model("", parallel=2)
    model.engine.prefix_budget = 250
    for letter in "ABCAD":
        list(model.generate(raw(letter * 100)))
    assert sorted(chr(sequence.ids[0]) for sequence in model.engine.sequences) == ["A", "C", "D"]
    assert last_events(model, [raw("C" * 101)])[0].cached_tokens == 100


def test_the_prefix_cache_holds_a_limited_number_of_sequences():
    model = scripted_model("", parallel=2)
    last_events(model, (raw(f"{number:03}") for number in range(100)))
    assert len(model.engine.sequences) == MAX_FINISHED
