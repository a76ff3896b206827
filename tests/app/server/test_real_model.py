"""`chatui serve` as a process, with SmolLM2-135M and real clients."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydantic
import pytest
import torch
import transformers

from chatui.engines import Control, Message, Request, Sampling, Tool, load
from support.serving import serve_command

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": NAME, "temperature": 0}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
CITY["additionalProperties"] = False


class Capital(pydantic.BaseModel):
    city: str
    is_large: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory, smollm_folder):
    home = tmp_path_factory.mktemp("served")
    flags = "--quant", "none", "--no-bf16", "--device", "cpu"
    with serve_command(NAME, *flags, log=home / "stderr", env=os.environ | {"CHATUI_HOME": str(home)}) as running:
        yield running


def test_every_client_gets_the_same_answer(server):
    whole = server.openai.chat.completions.create(messages=QUESTION, max_tokens=40, **GREEDY)
    answer = whole.choices[0].message.content
    assert "Paris" in answer and server.openai.models.list().data[0].id == NAME
    with server.openai.chat.completions.stream(messages=QUESTION, max_tokens=40, **GREEDY) as stream:
        assert stream.get_final_completion().choices[0].message.content == answer
    with server.openai.responses.stream(input=QUESTION, max_output_tokens=40, **GREEDY) as stream:
        assert stream.get_final_response().output_text == answer
    fields = {"model": NAME, "messages": QUESTION, "max_tokens": 40, "extra_body": {"temperature": 0}}
    with server.anthropic.messages.stream(**fields) as stream:
        assert "".join(stream.text_stream) == answer
    assert (
        server.anthropic.messages.count_tokens(model=NAME, messages=QUESTION).input_tokens == whole.usage.prompt_tokens
    )
    assert server.anthropic.models.retrieve(NAME).display_name == NAME
    with load(f"{server.url}/v1#{NAME}") as remote:
        *_, reply = remote.generate(Request(messages=QUESTION, top_logprobs=3), Control(Sampling(temperature=0)))
        assert (reply.text, reply.counts.prompt_tokens, remote.info.context) == (
            answer,
            whole.usage.prompt_tokens,
            8192,
        )


def test_schemas_and_required_calls_hold_in_each_dialect(server):
    chat, responses, messages = server.openai.chat.completions, server.openai.responses, server.anthropic.messages
    assert chat.parse(messages=QUESTION, response_format=Capital, **GREEDY).choices[0].message.parsed.city
    assert responses.parse(input=QUESTION, text_format=Capital, **GREEDY).output_parsed.city
    fields = {"model": NAME, "messages": QUESTION, "max_tokens": 200, "extra_body": {"temperature": 0}}
    assert messages.parse(output_format=Capital, **fields).parsed_output.city
    tools = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "map")]
    named = {"type": "function", "function": {"name": "map"}}
    reply = chat.create(messages=QUESTION, tools=tools, tool_choice=named, parallel_tool_calls=False, **GREEDY)
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.name == "map" and json.loads(call.function.arguments)["city"] in ("Paris", "Rome")
    choice = {"type": "any", "disable_parallel_tool_use": True}
    reply = messages.create(tools=[{"name": "map", "input_schema": CITY}], tool_choice=choice, **fields)
    assert [block.type for block in reply.content] == ["tool_use"]
    with load(f"{server.url}/v1#{NAME}") as remote:
        request = Request(messages=[Message("user", "Rome?")], tools=[Tool("map", "", CITY)], required_tools=["map"])
        assert (
            list(remote.generate(request, Control(Sampling(temperature=0, max_tokens=60))))[-1].tool_calls[0].name
            == "map"
        )


def test_echo_gives_the_logprobs_of_transformers(server, smollm_folder):
    texts = [
        "The Nile is the longest river in Africa, and it flows north through Sudan and Egypt to the sea.",
        "é",
        "A",
    ]
    prompts = transformers.AutoTokenizer.from_pretrained(smollm_folder)(texts)["input_ids"]
    module = transformers.AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    reply = server.openai.completions.create(prompt=prompts, echo=True, logprobs=1, max_tokens=1, **GREEDY)
    for text, ids, choice in zip(texts, prompts, reply.choices, strict=True):
        with torch.no_grad():
            expected = module(torch.tensor([ids])).logits[0].log_softmax(-1)
        found = choice.logprobs
        assert choice.text.startswith(text) and "".join(found.tokens[:-1]) == text and found.token_logprobs[0] is None
        np.testing.assert_allclose(found.token_logprobs[1:-1], expected[range(len(ids) - 1), ids[1:]], atol=1e-3)
        np.testing.assert_allclose([max(top.values()) for top in found.top_logprobs[1:]], expected.amax(-1), atol=1e-3)
    only = server.openai.completions.create(prompt=texts[0], echo=True, logprobs=0, max_tokens=0, **GREEDY)
    assert (only.choices[0].text, only.usage.completion_tokens) == (texts[0], 0)
    assert only.choices[0].logprobs.token_logprobs == reply.choices[0].logprobs.token_logprobs[:-1]
    chunks = server.openai.completions.create(prompt="1, 2, 3,", echo=True, stop=" 6", stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "1, 2, 3, 4, 5,"


def test_clients_together_get_what_each_gets_alone(server):
    def ask(seed, n=1):
        turns = [{"role": "user", "content": "Tell a story."}]
        fields = {"model": NAME, "temperature": 1, "max_tokens": 16, "logprobs": True, "top_logprobs": 2}
        reply = server.openai.chat.completions.create(messages=turns, seed=seed, n=n, **fields)
        return [(choice.message.content, choice.logprobs) for choice in reply.choices]

    alone = [ask(seed)[0] for seed in range(4)]
    assert len({text for text, _ in alone}) == 4 and ask(0, n=4) == alone
    with ThreadPoolExecutor(4) as threads:
        assert [reply for (reply,) in threads.map(ask, range(4))] == alone


def test_an_agents_second_request_reads_only_what_is_new(server):
    prose = " ".join(f"Rule {number}: be kind." for number in range(480))
    turns = [{"role": "system", "content": prose}, *QUESTION]
    first = server.openai.chat.completions.create(messages=turns, max_tokens=8, **GREEDY)
    server.openai.chat.completions.create(messages=[{"role": "user", "content": "A title?"}], max_tokens=4, **GREEDY)
    turns += [{"role": "assistant", "content": first.choices[0].message.content}, {"role": "user", "content": "Why?"}]
    second = server.openai.chat.completions.create(messages=turns, max_tokens=1, **GREEDY).usage
    assert second.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1 > 4000


def test_ctrl_c_ends_it_and_nothing_said_is_kept(tmp_path, chatui_home, smollm_folder, monkeypatch):
    monkeypatch.setenv("MY_KEY", "k3y-zebra")
    turns = [{"role": "user", "content": "zebra " * 600}]
    with serve_command(NAME, "--key-env", "MY_KEY", log=tmp_path / "stderr", key="k3y-zebra") as server:
        server.http.headers["x-api-key"] = "k3y-zebra"
        assert server.post(messages=[{"role": "zebra"}]).status_code == 400
        assert server.post(messages=turns, max_tokens=1).is_success
        events = server.events(messages=turns, ignore_eos=True)
        next(events)
        server.process.send_signal(signal.SIGINT)
        assert list(events)[-1]["error"]["code"] == "server_stopped" and server.process.wait(60) == 0
        printed = server.process.stdout.read()
    assert f"OPENAI_BASE_URL={server.url}/v1" in printed and "MY_KEY" in printed
    said = (tmp_path / "stderr").read_text()
    assert "400 invalid_request" in said and "zebra" not in said + printed
    assert (chatui_home / "data" / "chatui.log").read_text() == ""
    assert not [path for path in chatui_home.rglob("*") if "states" in path.parent.name or path.name == "chats.db"]
