"""The remote engine against llama.cpp's own server, with SmolLM2-135M on loopback."""

import json

import pytest

from chatui.engines import ChatuiError, Control, LoadOptions, Message, Request, Sampling, Text, load
from chatui.engines.backends.remote.endpoints import add_endpoint
from chatui.engines.core.events import Token
from support.gguf_conversion import convert
from support.gguf_files import smollm_vocabulary_keys, write_gguf
from support.llama_server import llama_server
from support.programs import require_programs

KEY = "sk-loopback"
QUESTION = (Message("user", "What is the capital of France?"),)


@pytest.fixture(scope="module")
def url(smollm_folder, tmp_path_factory):
    require_programs("llama-server")
    import torch
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    keys, tensors = convert(module, module.config.to_dict(), "llama")
    keys |= smollm_vocabulary_keys(smollm_folder) | {"tokenizer.ggml.eos_token_id": 2}
    keys["tokenizer.chat_template"] = json.loads((smollm_folder / "tokenizer_config.json").read_bytes())[
        "chat_template"
    ]
    file = write_gguf(tmp_path_factory.mktemp("server") / "smol.gguf", keys, tensors)
    with llama_server(file, f"--alias smol --api-key {KEY}") as (address, _):
        yield f"{address}/v1"
    file.unlink()


@pytest.fixture
def model(url, monkeypatch):
    monkeypatch.setenv("LOOPBACK_KEY", KEY)
    add_endpoint(url, "LOOPBACK_KEY")
    with load(url) as model:
        yield model


def answer(model, messages=QUESTION, **sampling):
    events = list(model.generate(Request(messages=messages, top_logprobs=3), Control(Sampling(**sampling))))
    return events[-1], [event for event in events if isinstance(event, Token)]


def test_the_reply_its_counts_and_its_probabilities_are_those_of_the_same_model_run_here(model, url, smollm_folder):
    assert (model.name, model.info.context) == (f"{url}#smol", 256)
    reply, tokens = answer(model, temperature=0, max_tokens=7)
    with load(str(smollm_folder), LoadOptions(device="cpu", quant="none", bf16=False)) as local:
        true_reply, true_tokens = answer(local, temperature=0, max_tokens=7)
    assert (reply.text, reply.token_ids, reply.counts) == (true_reply.text, true_reply.token_ids, true_reply.counts)
    assert ("Paris" in reply.text, reply.finish_reason) == (True, "length")
    assert [token.logprob for token in tokens] == pytest.approx([token.logprob for token in true_tokens], abs=0.02)
    assert "".join(model.tokenizer.piece(token.id) for token in tokens) == reply.text


def test_the_server_takes_the_seed_and_top_k(model):
    first, second, other = (answer(model, temperature=5, seed=seed, max_tokens=3)[0].text for seed in (1, 1, 2))
    assert first == second != other
    assert answer(model, temperature=5, top_k=1, max_tokens=3)[0].text == "The capital of"


def test_a_stopped_reply_frees_the_server_for_the_next(model):
    control = Control(Sampling(temperature=0))
    for event in model.generate(Request(messages=QUESTION, ignore_eos=True), control):
        control.cancelled |= isinstance(event, Text)
    assert (event.text, event.finish_reason) == ("The", "cancelled")
    assert answer(model, temperature=0, max_tokens=1)[0].text == "The"


def test_its_real_refusals(model, monkeypatch):
    with pytest.raises(ChatuiError, match="too long for the model"):
        answer(model, (Message("user", "1 " * 400),))
    monkeypatch.setenv("LOOPBACK_KEY", "wrong")
    with pytest.raises(ChatuiError, match="refused the key in LOOPBACK_KEY"):
        answer(model)


def test_a_chat_of_numbers_goes_on_past_the_context(model):
    readings = "\n".join(f"2025-03-{day:02},{1000 + 137 * day},2.{day:02}" for day in range(1, 4))
    messages = []
    for _ in range(6):
        messages.append(Message("user", readings))
        reply, _ = answer(model, messages, temperature=0, max_tokens=4)
        messages.append(reply.message)
        assert len(reply.token_ids) == 4
    assert model.prompt(Request(messages=messages[:-1])).left_out > 0


def test_the_server_holds_the_answer_to_a_schema(model):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    request = Request(messages=QUESTION, schema=schema | {"additionalProperties": False})
    *_, reply = model.generate(request, Control(Sampling(temperature=0, max_tokens=30)))
    assert json.loads(reply.text)["city"] in ("Paris", "Rome")
