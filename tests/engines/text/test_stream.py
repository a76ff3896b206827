import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chatui.engines.core.events import Text, Token
from chatui.engines.core.messages import Control, Request
from chatui.engines.core.options import Sampling
from support.scripted import TURN_START, byte_backend, chat, generate, pieces, scripted_model
from support.tiny_models import sentencepiece_backend

OPENS_THINKING = "{{ messages[-1].content }}<think>\n"
BACKENDS = {"bytes": byte_backend, "sentencepiece": sentencepiece_backend}


def speaking(*scripts, kind="sentencepiece"):
    backend = BACKENDS[kind]()
    return scripted_model(*scripts, backend=backend, vocab_size=backend.get_vocab_size())


def ids_of(text, kind="sentencepiece"):
    return BACKENDS[kind]().encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("kind", BACKENDS)
def test_characters_arrive_whole(kind):
    assert pieces(generate(speaking("猫🙂é", kind=kind))) == ["猫", "🙂", "é"]


@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.parametrize("limit", [4, 5, 6])
def test_a_limit_inside_a_character_leaves_one_mark(kind, limit):
    reply = generate(speaking("猫🙂é", kind=kind), sampling=Sampling(max_tokens=limit))[-1]
    assert (reply.text, reply.finish_reason) == ("猫\ufffd", "length")


def test_a_token_carries_its_text_and_a_split_character_goes_with_its_last_token():
    events = generate(scripted_model(["aé", TURN_START, "b"]))
    assert [event.text for event in events if isinstance(event, Token)] == ["a", "", "é", "<|im_start|>", "b"]
    assert events[-1].text == "aéb"


def test_invalid_bytes_do_not_hold_up_the_text():
    script = [*[0x80] * 300, "a", "\ufffd" * 5, "猫"]
    events = generate(scripted_model(script))
    assert events[-1].text == "\ufffd" * 300 + "a" + "\ufffd" * 5 + "猫"
    assert pieces(events[:200])


@pytest.mark.parametrize("kind", BACKENDS)
@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.text(" \nred猫🙂é\ufffd", max_size=24))
def test_pieces_join_to_a_decode_of_all_ids(kind, text):
    model = speaking(ids := ids_of(text + ".", kind), kind=kind)
    assert "".join(pieces(generate(model))) == model.tokenizer.decode(ids)


def test_spaces_survive_where_a_reply_is_continued():
    text = "red green blue\n    red"
    ids = ids_of(text)
    model = speaking(ids, ids[1:])
    first = generate(model, sampling=Sampling(max_tokens=1))[-1]
    events = generate(model, resume_ids=first.token_ids)
    assert first.text == "red"
    assert pieces(events)[:2] == ["red", " green"]
    assert (events[-1].text, events[-1].token_ids) == (text, tuple(ids))


@pytest.mark.parametrize("prompt", ["red", "猫"])
def test_a_raw_continuation_keeps_its_first_space(prompt):
    assert generate(speaking(ids_of("green")), prompt, raw=True)[-1].text == " green"
    assert generate(speaking("猫"), prompt, raw=True)[-1].text == "猫"


def test_a_piece_has_its_leading_space():
    assert speaking().tokenizer.piece(ids_of("green")[0]) == " green"


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (OPENS_THINKING, "add them</think>4"),
        (None, "<think>add them</think>4"),
        (None, "\n<think>\nadd them\n</think>\n\n4"),
    ],
)
def test_reasoning_is_split_from_the_answer(template, script):
    events = generate(scripted_model(script, template=template))
    assert "".join(pieces(events, reasoning=True)) == events[-1].reasoning == "add them"
    assert "".join(pieces(events)) == events[-1].text == "4"


def test_reasoning_tags_may_be_special_tokens():
    backend = byte_backend()
    backend.add_special_tokens(["<think>", "</think>"])
    reply = generate(scripted_model([259, "why", 260, "4", TURN_START], backend=backend, vocab_size=261))[-1]
    assert (reply.reasoning, reply.text) == ("why", "4")


def test_an_unclosed_block_stays_reasoning():
    reply = generate(scripted_model("add them</think>4", template=OPENS_THINKING), sampling=Sampling(max_tokens=8))[-1]
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("add them", "", "length")


@pytest.mark.parametrize("text", ["Write <think> and </think>.", "<thin", "  <b>", "["])
def test_text_that_only_resembles_a_block_is_the_answer(text):
    reply = generate(scripted_model(text))[-1]
    assert (reply.reasoning, reply.text) == ("", text)


def test_thinking_can_be_ended_from_outside():
    closing = "\n</think>\n\n"
    model = scripted_model("<think>a" + "x" * len(closing) + "4")
    control = Control()
    for event in model.generate(Request(messages=chat("hi")), control):
        control.end_thinking |= isinstance(event, Text)
    assert (event.reasoning, event.text) == ("a", "4")
    assert closing.encode() in bytes(model.engine.ids[-20:])


@pytest.mark.parametrize(
    ("script", "stops", "text"),
    [
        ("one END two", ("END",), "one "),
        ("aaab!", ("aab",), "a"),
        ("one EN", ("END",), "one EN"),
        ("a猫b", ("b", "猫"), "a"),
        ("<think>END</think>xENDy", ("END",), "x"),
    ],
)
def test_no_part_of_a_stop_string_shows(script, stops, text):
    events = generate(scripted_model(script), stop=stops)
    assert "".join(pieces(events)) == events[-1].text == text
    assert events[-1].finish_reason == "stop"
