"""Replies in each model's own markup, through the real loop, with that markup as special tokens."""

import re

import pytest

from chatui.engines.core.events import Reply, Text
from chatui.engines.core.messages import Control, Message, Request
from chatui.engines.core.model import Ability
from chatui.engines.core.progress import Notice
from chatui.engines.text.output_formats import COMMON, FORMATS
from chatui.engines.text.stream import TextStream
from chatui.engines.text.template import ChatTemplate, named_template
from support.scripted import byte_backend, chat, generate, pieces, scripted_model

SPECIAL = re.compile(r"<\|[\w|]+\|>|</?\w+[:|]\w+>|\[e~\[")
HARMONY = "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>B<|return|>"
# A format, how its prompt ends, and a reply that reasons A and answers B.
REPLIES = [
    ("harmony", "<|start|>assistant", HARMONY),
    ("harmony", "<|start|>assistant", HARMONY.replace("<|return|>", "<|end|>")),
    ("solar", "<|begin|>assistant", "<|think|>A<|end|><|begin|>assistant<|content|>B<|end|>"),
    ("muse", "<|start|>assistant", " to=self<|message|>A<|eom|><|start|>assistant to=user<|message|>B<|eot|>"),
    ("command", "<|CHATBOT_TOKEN|>", "<|START_THINKING|>A<|END_THINKING|><|START_RESPONSE|>B<|END_RESPONSE|>"),
    ("command", "<|START_THINKING|>", "A<|END_THINKING|><|START_TEXT|>B<|END_TEXT|>"),
    ("apriel", "<|assistant|>", "Here are my reasoning steps:\nA\n[BEGIN FINAL RESPONSE]\nB[END FINAL RESPONSE]"),
    ("apriel", "Here are my reasoning steps:\n", "A\n[BEGIN FINAL RESPONSE]\nB<|im_end|>"),
    ("granite-3.3", "<|end_of_role|>", "<think>A</think><response>B</response>"),
    ("apertus", "<|assistant_start|>", "<|inner_prefix|>A<|inner_suffix|>B<|assistant_end|>"),
    ("seed", "assistant\n", "<seed:think>A</seed:think>\nB<seed:eos>"),
    ("glm", "<|assistant|><think>", "A</think>B<|user|>"),
    ("ling", "<think>", "A</think>B<|role_end|>"),
    ("laguna", "<think>", "A</think>B</assistant>"),
    ("reka", "<think>", "A</think>B<sep>"),
    ("minimax", "ai\n", "<mm:think>A</mm:think>B[e~["),
    ("k2", "<ifm|think>\n", "A</ifm|think>B<|ifm|im_end|>"),
    ("hunyuan", "<think:opensource>", "A</think:opensource>B<|im_end|>"),
    ("kimi-k3", "<|open|>think<|sep|>", "A<|close|>think<|sep|><|open|>response<|sep|>B<|close|>response<|sep|>"),
    (
        "inkling",
        "<|message_model|>",
        "<|content_thinking|>A<|end_message|><|message_model|><|content_text|>B<|end_message|>",
    ),
]


def model_that_says(reply, template, **details):
    backend = byte_backend()
    backend.add_special_tokens(sorted(set(SPECIAL.findall(reply + template + HARMONY))))
    script = backend.encode(reply + "never").ids
    return scripted_model(script, template=template, backend=backend, vocab_size=backend.get_vocab_size(), **details)


def harmony_model(reply):
    return model_that_says(reply, named_template("harmony").source)


def test_every_format_has_a_reply():
    assert {name for name, _, _ in REPLIES} == set(FORMATS)


@pytest.mark.parametrize(("name", "prompt_end", "reply"), REPLIES)
def test_reasoning_and_answer_are_told_apart_and_the_turn_ends(name, prompt_end, reply):
    model = model_that_says(reply, f"{{# {FORMATS[name].marker} #}}{{{{ messages[0].content + {prompt_end!r} }}}}")
    assert model.template.output_format is FORMATS[name]
    events = generate(model)
    assert (events[-1].reasoning, events[-1].text, events[-1].finish_reason) == ("A", "B", "stop")
    assert (pieces(events, reasoning=True), pieces(events)) == (["A"], ["B"])


def test_a_closing_tag_is_no_end_token_even_if_the_file_says_so():
    model = harmony_model(HARMONY)
    model.end_ids |= {model.tokenizer.controls["<|end|>"]}
    assert generate(model)[-1].text == "B"


def test_an_answer_without_reasoning_loses_its_markup():
    reply = generate(harmony_model("<|channel|>final<|message|>B<|start|>C<|return|>"))[-1]
    assert (reply.reasoning, reply.text) == ("", "BC")


def test_a_reply_that_is_stopped_within_the_markup_shows_none_and_can_be_continued():
    request = Request(messages=chat("hi"))
    for length in range(12, 30):
        model = harmony_model(HARMONY)
        ids = model.engine.scripts[0]
        model.engine.scripts = [ids[:length], ids[length:]]
        *_, first = model.generate(request)
        assert (first.reasoning, first.text) == ("A", "")
        assert generate(model, resume_ids=first.token_ids)[-1].text == "B"


def test_ending_the_thinking_opens_the_final_channel():
    forced = "<|end|><|start|>assistant<|channel|>final<|message|>"
    model = harmony_model("<|channel|>analysis<|message|>A" + "x" * 18 + "B<|return|>")
    control = Control(model.defaults)
    for event in model.generate(Request(messages=chat("hi")), control):
        control.end_thinking |= isinstance(event, Text)
    assert isinstance(event, Reply) and (event.reasoning, event.text) == ("A", "B")
    assert forced in model.tokenizer.decode(event.token_ids)


def test_another_model_sees_no_markup_of_this_one():
    reply = generate(harmony_model(HARMONY))[-1]
    other = scripted_model(template="{% for m in messages %}[{{ m.content }}]{% endfor %}")
    assert (
        other.prompt(Request(messages=(Message("user", "a"), reply.message, Message("user", "b")))).text == "[a][B][b]"
    )


def test_markup_is_plain_text_for_a_model_of_another_format():
    stream = TextStream((), output_format=COMMON)
    stream.push("<response>B</response> Here are my reasoning steps:")
    assert stream.text == "<response>B</response> Here are my reasoning steps:"


def test_a_marker_that_the_template_puts_together_is_found():
    assert ChatTemplate("{{ '<think:%s>' % 'opensource' }}", "").output_format is FORMATS["hunyuan"]


def test_granite_has_another_name_for_the_thinking_switch():
    template = ChatTemplate("{{ 'Use <response></response>.' if thinking else 'No.' }}", "")
    assert template.can_switch_thinking
    assert template.render(chat("hi"), {}, thinking=True).startswith("Use")


@pytest.mark.parametrize(("effort", "written"), [("auto", "medium"), ("low", "low"), ("high", "high")])
def test_the_reasoning_effort_reaches_the_template(effort, written):
    model = harmony_model(HARMONY)
    assert Ability.REASONING_EFFORT in model.abilities
    assert f"Reasoning: {written}\n" in model.prompt(Request(messages=chat("hi"), reasoning_effort=effort)).text


def test_an_effort_that_the_template_does_not_take_is_pointed_out():
    events = generate(scripted_model("x"), reasoning_effort="high")
    assert ["no reasoning effort" in event.text for event in events if isinstance(event, Notice)] == [True]
