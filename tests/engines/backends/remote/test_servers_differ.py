"""Whatever is legal or common is taken, and no chat is refused over a part that it does not need."""

import gzip
import itertools
import json
import math

import pytest

from chatui.engines import ChatuiError, Control, Message, Request, Sampling, Text, load
from chatui.engines.backends.remote.endpoints import add_endpoint
from chatui.engines.backends.remote.errors import TooLong
from chatui.engines.core.events import Reclassified, Started, Token
from chatui.engines.core.progress import Notice, Progress
from support.app_driver import chat_app, stored_chats
from support.interface import chatui_output
from support.mock_server import DONE, MockServer, delta, event, says

HI = (Message("user", "hi"),)
READINGS = "\n".join(f"2025-03-{day:02},{day * 7 % 24:02},{1000 + 137 * day},2.{day:02}" for day in range(1, 19))
THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "Seven times thirteen."}]}


def answer(server, messages=HI, sampling=None, **details):
    with load(f"{server.url}#org/big") as model:
        return list(model.generate(Request(messages=messages, **details), Control(sampling or Sampling())))


def notices(events):
    return " ".join(one.text for one in events if isinstance(one, Notice))


def listing(owner, **more):
    return 200, {"data": [{"id": "org/big", "owned_by": owner, **more}]}


@pytest.mark.parametrize(
    "stream",
    [
        [piece.replace(b"\n", b"\r") for piece in says("a", "🙂b")],
        [b"\xef\xbb\xbf", b"foo: bar\n", delta("a"), b"x-trace\n\n", *says("🙂b")],
        [delta("a"), b"event: ping\ndata: alive\n\n", b"event: ping\ndata: {half\n\n", b"data:\n\n", *says("🙂b")],
        [delta("a"), delta("🙂b", finish="stop").rstrip()],
        [piece[:-1] for piece in says("a", "🙂b")],
        (200, [gzip.compress(b"".join(says("a", "🙂b")))], {"Content-Encoding": "gzip"}),
        says("a\ud83d", "\ude42b"),
        [bytes([byte]) for byte in b"".join(says("a", "?b")).replace(b"?", "🙂".encode())],
        [b'data: {"choices": [{"delta":\ndata: {"content": "a"}}]}\n\n', *says("🙂b")],
        [delta([{"type": "text", "text": "a"}, {"type": "image"}]), *says("🙂b")],
        [delta("a", logprobs={"content": "none"}), event({"choices": None, "usage": [], "error": None}), *says("🙂b")],
        [delta("a", logprobs=[1]), delta("🙂b", finish=7), event({"usage": {"prompt_tokens": "many"}}), DONE],
    ],
)
def test_the_whole_reply_comes_through(stream):
    with MockServer(stream) as server:
        reply = answer(server)[-1]
    assert (reply.text, reply.finish_reason) == ("a🙂b", "stop")


def test_a_logprob_of_minus_infinity():
    top = [{"token": "a", "logprob": 0}, {"token": "b", "logprob": -math.inf}, {"token": "\ud83d", "logprob": math.nan}]
    chances = {"content": [{"token": "a", "logprob": 0, "top_logprobs": top}]}
    with MockServer([delta("a", "stop", chances)]) as server:
        (token,) = (one for one in answer(server, top_logprobs=3) if isinstance(one, Token))
    assert [logprob for _, logprob in token.top_logprobs] == [0, -9999, -9999]


def test_reasoning_as_a_part():
    with MockServer([delta("", role="assistant"), delta([THOUGHT]), *says("No.")]) as server:
        reply = answer(server)[-1]
    assert (reply.reasoning, reply.text) == ("Seven times thirteen.", "No.")


@pytest.mark.parametrize(
    "models",
    [(500, {}), (403, {}), (200, [b"<html>"]), (200, {"data": [{"id": "org/big", "max_model_len": "auto"}, 7]})],
)
def test_a_list_of_models_that_cannot_be_read_does_not_stop_a_named_one(models):
    with MockServer() as server:
        server.listing = models
        assert answer(server)[-1].text == "Hello there"


def test_the_token_limit_holds_on_a_server_that_ignores_it():
    with MockServer(itertools.repeat(delta("x"))) as server:
        events = answer(server, sampling=Sampling(max_tokens=5))
        assert server.hung_up.wait(60)
    assert (events[-1].text, events[-1].finish_reason, events[-1].context_full) == ("xxxxx", "length", False)
    assert "past the token limit" in notices(events)


@pytest.mark.parametrize("filler", [b": still here\n" * 100, b"event: ping\ndata: {}\n\n", delta("")])
def test_the_time_out_and_a_stop_hold_on_a_server_that_only_says_that_it_is_there(filler):
    with MockServer(itertools.repeat(filler)) as server, load(server.url) as model:
        control = Control()
        server.on_request = lambda: setattr(control, "cancelled", True)
        assert list(model.generate(Request(messages=HI), control))[-1].finish_reason == "cancelled"
        assert server.hung_up.wait(60)
        object.__setattr__(model._endpoint, "timeout", 0.3)
        with pytest.raises(ChatuiError, match=r"sent nothing for 0\.3 s"):
            list(model.generate(Request(messages=HI)))


def test_llama_server_s_progress_is_shown():
    reading = event({"choices": [{"delta": {}}], "prompt_progress": {"total": 900, "processed": 512}})
    with MockServer([reading, *says("ok")]) as server:
        assert Progress("Reading the prompt", 512, 900, "tokens") in answer(server)


@pytest.mark.parametrize(
    ("owner", "sent", "not_sent"),
    [
        ("library", {"reasoning_effort": "none"}, ["chat_template_kwargs", "repetition_penalty"]),
        ("organization_owner", {"repeat_penalty": 1.2}, ["repetition_penalty"]),
        ("vllm", {"repetition_penalty": 1.2, "chat_template_kwargs": {"enable_thinking": False}}, ["reasoning_effort"]),
        ("somebody", {"repetition_penalty": 1.2, "repeat_penalty": 1.2, "reasoning_effort": "none"}, []),
    ],
)
def test_each_server_gets_its_own_words(owner, sent, not_sent):
    with MockServer() as server:
        server.listing = listing(owner)
        events = answer(server, sampling=Sampling(repetition_penalty=1.2), thinking=False)
    assert {key: server.bodies[0].get(key) for key in (*sent, *not_sent)} == sent | dict.fromkeys(not_sent)
    assert ("no repetition_penalty, so" in notices(events)) == (owner == "library")


def test_openai_s_refusals_cost_neither_the_limit_nor_the_reply(monkeypatch):
    limit = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    chances = "You are not allowed to request logprobs from this model"
    monkeypatch.setenv("KEY", "sk-1")
    with MockServer((400, {"error": {"message": limit}}), (403, {"error": {"message": chances}}), says("ok")) as server:
        add_endpoint(server.url, "KEY")
        with load(server.url) as model:
            request, control = Request(messages=HI, top_logprobs=8), Control(Sampling(max_tokens=9))
            first, second = (list(model.generate(request, control)) for _ in range(2))
    assert (first[-1].text, second[-1].text, len(server.bodies)) == ("ok", "ok", 4)
    for body in server.bodies[2:]:
        assert (body["max_completion_tokens"], "max_tokens" in body, "logprobs" in body) == (9, False, False)
    assert "refused logprobs" in notices(first)


@pytest.mark.parametrize("refusal", [(400, {"error": "Bad request"}), [event({"error": "logprobs are not supported"})]])
def test_probabilities_give_way_to_any_refusal(refusal):
    with MockServer(refusal, says("ok")) as server:
        assert answer(server, top_logprobs=8)[-1].text == "ok"


def test_a_system_prompt_reaches_a_server_that_takes_none():
    def serve(body):
        is_refused = body["messages"][0]["role"] == "system"
        return (400, {"message": "System role not supported"}) if is_refused else says("ok")

    with MockServer(serve) as server:
        events = answer(server, (Message("system", "Be brief"), *HI))
    assert server.bodies[-1]["messages"] == [{"role": "user", "content": "Be brief\n\nhi"}]
    assert "takes no system prompt" in notices(events)


def test_earlier_reasoning_goes_to_the_server_s_template():
    with MockServer() as server:
        answer(server, (*HI, Message("assistant", "B", "A"), *HI))
    assert server.bodies[0]["messages"][1] == {"role": "assistant", "content": "B", "reasoning_content": "A"}


def test_an_end_tag_alone_ends_reasoning_and_is_expected_from_then_on():
    with MockServer(says("A", "</th", "ink>\n\nB"), says("C</think>D"), says("Only an answer")) as server:
        first, second, third = (answer(server) for _ in range(3))
    assert Reclassified("B", "A") in first
    assert [one for one in second if isinstance(one, Text | Reclassified)] == [Text("C", True), Text("D")]
    replies = [(events[-1].reasoning, events[-1].text) for events in (first, second, third)]
    assert replies == [("A", "B"), ("C", "D"), ("", "Only an answer")]


@pytest.mark.parametrize("text", ["It ends with `</think>`.", "Write <think> and </think>."])
def test_an_end_tag_that_is_talked_about_stays_in_the_answer(text):
    with MockServer(says(text)) as server:
        assert answer(server)[-1].text == text


def test_a_pipe_gets_only_the_answer_of_a_reply_with_an_end_tag_alone():
    with MockServer(says("A", "</think>", "B")) as server:
        assert [chatui_output("run", server.url, "-p", "hi") for _ in range(2)] == ["B\n", "B\n"]


async def test_the_app_folds_what_turns_out_to_be_reasoning():
    with MockServer(says("Pondering", "</think>", "B")) as server:
        async with chat_app(model=server.url, loader=load) as app:
            await app.say("hi")
            assert "Thought" in app.text
            assert "Pondering" not in app.text
    assert [(one.reasoning, one.content) for one in stored_chats()[0].branch()[1:]] == [("Pondering", "B")]


def test_a_router_s_context_is_not_trusted():
    with MockServer() as server:
        server.listing = listing("llamacpp", context_length=131072)
        assert load(server.url).info.context == 0


def test_an_empty_reply_gets_a_notice():
    with MockServer(says()) as server:
        assert "sent an empty reply" in notices(answer(server))


@pytest.mark.parametrize("tells", ["its context", "its counts when it refuses", "nothing"])
def test_a_chat_of_numbers_goes_on_past_the_context(tells):
    def serve(body):
        count = sum(len(message["content"]) + 20 for message in body["messages"]) * 4 // 3
        if count <= 2048:
            return [delta("Noted.", "stop"), event({"usage": {"prompt_tokens": count, "completion_tokens": 2}}), DONE]
        counts = {} if tells == "nothing" else {"n_prompt_tokens": count, "n_ctx": 2048}
        return 400, {"error": {"message": "the request exceeds the available context size", **counts}}

    with MockServer(serve) as server:
        server.listing = listing("llamacpp", meta={"n_ctx": 2048} if tells == "its context" else {})
        messages, left_out = [Message("system", "Be brief")], []
        with load(server.url) as model:
            for _ in range(12):
                events = list(model.generate(Request(messages=(*messages, Message("user", READINGS)))))
                messages += [Message("user", READINGS), events[-1].message]
                left_out += [one.left_out for one in events if isinstance(one, Started)]
                assert server.bodies[-1]["messages"][0]["content"] == "Be brief"
            assert len(server.bodies) <= 12 + {"its context": 0, "its counts when it refuses": 1, "nothing": 2}[tells]
            assert left_out[0] == 0 < left_out[-1] < 22
            with pytest.raises(ChatuiError, match="too long for the model"):
                list(model.generate(Request(messages=(*messages, Message("user", READINGS * 9)))))


def test_a_token_limit_that_takes_the_chat_over_the_context_gives_way_before_any_turn():
    said = "'max_tokens' is too large. The maximum context length is 4096 tokens; your request has 300 input tokens"
    with MockServer((400, {"message": said}), says("ok")) as server:
        answer(server, (*HI, Message("assistant", "yes"), *HI), Sampling(max_tokens=4000))
    assert (len(server.bodies[1]["messages"]), "max_tokens" in server.bodies[1]) == (3, False)


@pytest.mark.parametrize(
    "said",
    [
        json.dumps({"error": {"n_prompt_tokens": 2300, "n_ctx": 2048}}),
        "This model's maximum context length is 2048 tokens. However, your messages resulted in 2300 tokens.",
        "maximum context length is 2048 tokens. However, you requested 2400 tokens (2300 in the messages, 100 in",
        "The input (2300 tokens) is longer than the model's context length (2048 tokens).",
        "prompt is too long: 2300 tokens > 2048 maximum",
    ],
)
def test_the_counts_in_a_refusal_are_read(said):
    refusal = TooLong("", said, 400)
    assert (refusal.prompt_tokens, refusal.context) == (2300, 2048)


@pytest.mark.parametrize(
    ("reads", "sent"),
    [
        ("m.content", {"content": "<think>\nA\n</think>\n\nB"}),
        ("m.reasoning_content", {"content": "B", "reasoning_content": "A"}),
    ],
)
def test_llama_server_gets_earlier_reasoning_where_its_template_looks_for_it(reads, sent):
    with MockServer() as server:
        server.listing = listing("llamacpp")
        server.pages["/props"] = (
            200,
            {"chat_template": "</think>{% for m in messages %}{{ " + reads + " }}{% endfor %}"},
        )
        answer(server, (*HI, Message("assistant", "B", "A"), *HI))
    assert server.bodies[0]["messages"][1] == {"role": "assistant", **sent}


def test_ollama_s_context_is_asked_for_without_the_key_and_its_silent_cut_is_said(monkeypatch):
    monkeypatch.setenv("KEY", "sk-1")
    turns = [Message(role, READINGS) for role in ("user", "assistant") * 4]
    with MockServer() as server:
        add_endpoint(server.url, "KEY")
        server.listing = listing("library")
        loaded = 200, {"models": [{"name": "a copy", "digest": "1f", "context_length": 2048}]}
        server.pages["/api/tags"] = 200, {"models": [{"name": "org/big", "digest": "1f"}]}
        server.on_request = lambda: server.pages.update({"/api/ps": loaded})
        with load(server.url) as model:
            first, second = (list(model.generate(Request(messages=(*turns, *HI)))) for _ in range(2))
    assert ("has cut this prompt" in notices(first), notices(second)) == (True, "")
    assert len(server.bodies[1]["messages"]) < len(server.bodies[0]["messages"])
    assert server.keys == ["Bearer sk-1", None, None, "Bearer sk-1", None, None, "Bearer sk-1"]
