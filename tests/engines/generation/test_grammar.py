"""Answers that keep to a schema or a regex."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest

from chatui.engines import ChatuiError, Control, LoadOptions, Message, Reply, Request, Sampling, Text, load
from chatui.engines.core.events import Token
from chatui.engines.text.custom_tokenizer import Bytes, CustomTokenizer
from support.scripted import VOCAB_SIZE, byte_backend, chat, generate, scripted_model

RIVER = {"type": "object", "properties": {"river": {"enum": ["Nile", "Po"]}}, "required": ["river"]}
CLOSED = {"additionalProperties": False}
THINKS = "{% for m in messages %}{{ m.content }}{% endfor %}{# </think> #}"
SCALARS = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -5, "exclusiveMaximum": 300},
    {"type": "integer", "minimum": 0, "maximum": 1000, "multipleOf": 7},
    {"type": "number", "minimum": 0.5, "maximum": 2},
    {"type": "string", "minLength": 2, "maxLength": 12},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    {"type": "string", "format": "ipv4"},
    {"type": ["string", "null"], "maxLength": 5},
    {"enum": ["red", "grün", '"', 3, None, [1]]},
    {"const": "<|im_end|>"},
    {"$ref": "#/$defs/small"},
]


def noise(count=300):
    return list(np.random.default_rng(0).normal(size=(count, VOCAB_SIZE)).astype(np.float32))


def random_schema(rng, depth=0):
    kind = rng.choice(["object", "object", "array", "anyOf", "tuple", *["scalar"] * 5 * depth])
    if kind == "scalar" or depth == 3:
        return rng.choice(SCALARS)
    parts = [random_schema(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    if kind == "array":
        return {"type": "array", "items": parts[0], "minItems": rng.randint(0, 2), "maxItems": 3}
    if kind == "tuple":
        return {"type": "array", "prefixItems": parts, "items": False, "minItems": len(parts)}
    if kind == "anyOf":
        return {"anyOf": parts}
    names = rng.sample(["name", "a b", "größe", "x/y", "id", "tags"], len(parts))
    return {"type": "object", "properties": dict(zip(names, parts, strict=True)), "required": names[:2], **CLOSED}


@pytest.fixture(scope="module")
def real_model(tmp_path_factory):
    options = LoadOptions(device="cpu", cache_dir=str(tmp_path_factory.mktemp("cache")))
    with load("HuggingFaceTB/SmolLM2-135M-Instruct", options) as model:
        yield model


def test_every_finished_reply_of_a_hot_model_is_valid(real_model):
    rng, definitions = random.Random(0), {"$defs": {"small": {"type": "integer", "minimum": 1, "maximum": 3}}}
    schemas = [random_schema(rng) | definitions for _ in range(200)]
    requests = [
        (
            Request(messages=chat("Invent some data."), schema=schema),
            Control(Sampling(temperature=1.5, seed=seed, max_tokens=150)),
        )
        for seed, schema in enumerate(schemas)
    ]
    finished = 0
    for index, event in real_model.generate_many(requests):
        assert not isinstance(event, ChatuiError), (schemas[index], event)
        if isinstance(event, Reply) and event.finish_reason == "stop":
            jsonschema.validate(json.loads(event.text), schemas[index], format_checker=jsonschema.FormatChecker())
            finished += 1
    assert finished > 190


def test_forced_text_takes_one_step_and_speculation_changes_no_token(real_model, monkeypatch):
    key = "the name of the longest river in Africa"
    schema = {"type": "array", "minItems": 4, "maxItems": 4}
    schema["items"] = {
        "type": "object",
        "properties": {key: {"type": "string", "maxLength": 9}},
        "required": [key],
        **CLOSED,
    }
    steps, step = [], real_model.engine.step
    monkeypatch.setattr(real_model.engine, "step", lambda feeds: steps.append(len(feeds[0].ids)) or step(feeds))

    def tokens(**request):
        events = generate(real_model, "Rivers?", Sampling(seed=1), schema=schema, top_logprobs=2, **request)
        return [event for event in events if isinstance(event, Token)]

    plain = tokens(speculate=False)
    assert len(steps) < len(plain) / 2 and all(token.top_logprobs for token in plain)
    assert tokens() == plain
    monkeypatch.setattr(real_model.engine, "draft_tokens", 0)
    assert tokens() == plain


@pytest.mark.parametrize("pattern", [r"\d{3}-[a-f]{2}", "^(yes|no)$", r"\[TH[A-Z]{2}", "a/b\n.", "é{2}😀"])
def test_the_whole_answer_matches_a_regex(pattern):
    reply = generate(scripted_model(noise()), regex=pattern)[-1]
    assert re.fullmatch(pattern, reply.text) and reply.finish_reason == "stop"


def test_a_users_tokenizer_without_an_end_token_works_too():
    model = scripted_model([row[:256] for row in noise()], vocab_size=256, end_ids=())
    model._tokenizer = CustomTokenizer(Bytes(), "bytes")
    assert json.loads(generate(model, schema=RIVER | CLOSED)[-1].text)["river"] in ("Nile", "Po")


@pytest.mark.parametrize("as_tokens", [True, False])
@pytest.mark.parametrize("opened", [True, False])
def test_reasoning_stays_free(as_tokens, opened):
    backend = byte_backend()
    backend.add_tokens(["<think>", "</think>"] * as_tokens)
    script = backend.encode("<think>" * (not opened) + 'Not {JSON at all.\n</think>\n\n{"river": "Po"}').ids
    model = scripted_model(script, template=THINKS + "<think>" * opened, backend=backend, vocab_size=261)
    reply = generate(model, schema=RIVER)[-1]
    assert (reply.reasoning, reply.text) == ("Not {JSON at all.", '{"river": "Po"}')


def test_a_harmony_answer_keeps_its_markup_out():
    backend = byte_backend()
    backend.add_special_tokens(["<|channel|>", "<|message|>", "<|end|>", "<|start|>"])
    script = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>12"
    model = scripted_model(
        backend.encode(script).ids, template="hi{# <|channel|>final #}", backend=backend, vocab_size=263
    )
    reply = generate(model, schema={"type": "integer"})[-1]
    assert (reply.reasoning, reply.text) == ("hm", "12")


def test_thinking_can_be_ended_and_sliders_move():
    model, control = scripted_model(["<think>abc", *noise()], template=THINKS), Control()
    for event in model.generate(Request(messages=(Message("user", "hi"),), schema=RIVER | CLOSED), control):
        if isinstance(event, Text):
            control.end_thinking, control.sampling = True, Sampling(temperature=3, repetition_penalty=2)
    assert event.reasoning == "a" and json.loads(event.text)["river"] in ("Nile", "Po")


def test_a_reply_continues_within_its_schema_or_is_refused():
    reply = generate(scripted_model(noise()), schema=RIVER | CLOSED, resume_ids=list(b'{"river": "N'))[-1]
    assert reply.text == '{"river": "Nile"}'
    with pytest.raises(ChatuiError, match="Retry the whole reply"):
        generate(scripted_model(noise()), schema=RIVER, resume_ids=list(b"Hello"))


@pytest.mark.parametrize(
    ("request_fields", "named"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"properties": {"a": {"not": {}}}}}, '"not"'),
        ({"schema": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"schema": {"oneOf": [{"type": "string"}, {"maxLength": 3}]}}, "oneOf"),
        ({"schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a", "schema": {}}, "not to both"),
        ({"schema": "{}"}, "a JSON object"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(request_fields, named):
    with pytest.raises(ChatuiError, match=named) as refusal:
        generate(scripted_model("a"), **request_fields)
    assert "rule_" not in str(refusal.value) and "\n" not in str(refusal.value)
