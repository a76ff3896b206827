import json
import traceback
from pathlib import Path

import pytest

from chatui.engines import ChatuiError, Control, LoadOptions, Message, Model, Reply, Request, Sampling, Text, load
from chatui.engines.backends.remote.endpoints import add_endpoint, base_url, read_endpoints, remove_endpoint
from chatui.engines.core.events import BrokenReply, Started, Token
from chatui.engines.core.model import Ability
from chatui.engines.core.progress import Monitor, Notice
from chatui.engines.model import require_local
from support import interface
from support.mock_server import DONE, WAIT, MockServer, delta, event, says
from support.model_files import write_files

KEY = "sk-very-secret"
HI = (Message("user", "hi"),)


def ask(server, control=None, messages=HI, **details):
    with load(f"{server.url}#org/big") as model:
        yield from model.generate(Request(messages=messages, **details), control)


def notices(events):
    return " ".join(event.text for event in events if isinstance(event, Notice))


@pytest.mark.parametrize(
    "stream",
    [
        [delta(reasoning_content="add"), delta(reasoning_content=" them"), *says("4")],
        [delta(reasoning="add them"), delta("4", finish="stop")],
        says("<thi", "nk>add them</th", "ink>\n4"),
        [b": ping\r\n\r\n", b"event: x\r\n", delta("<think>add them</think>4").replace(b"\n", b"\r\n"), DONE.strip()],
        (200, {"choices": [{"message": {"content": "4", "reasoning": "add them"}, "finish_reason": "stop"}]}),
    ],
)
def test_reasoning_is_told_from_the_answer_in_every_dialect(stream):
    with MockServer(stream) as server:
        *events, reply = ask(server)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("add them", "4", "stop")
    assert "".join(event.text for event in events if isinstance(event, Text) and not event.is_reasoning) == "4"


def test_the_reasoning_effort_is_sent_only_if_it_is_set():
    with MockServer(says("a"), says("b")) as server:
        for effort in ("high", "auto"):
            list(ask(server, reasoning_effort=effort))
    assert [body.get("reasoning_effort") for body in server.bodies] == ["high", None]


def test_several_requests_take_turns_and_one_fails_alone():
    with MockServer(says("one"), (429, {"error": "slow down"}), says("three")) as server, load(server.url) as model:
        events = list(model.generate_many([Request(messages=HI)] * 3))
        assert Ability.BATCH not in model.abilities
    assert [index for index, _ in events] == sorted(index for index, _ in events)
    first, second, third = dict(events).values()
    assert (first.text, third.text) == ("one", "three") and isinstance(second, ChatuiError)


def test_usage_and_probabilities_are_the_server_s():
    top = [{"token": "No", "logprob": -2.0}, {"token": "Yes", "logprob": -0.2}]
    chances = {"content": [{"token": "Yes", "logprob": -0.2, "top_logprobs": top}]}
    usage = event({"choices": [], "usage": {"prompt_tokens": 31, "completion_tokens": 2}})
    with MockServer([delta("Yes", "length", chances), usage, DONE]) as server, load(server.url) as model:
        events = list(model.generate(Request(messages=HI, top_logprobs=2)))
        (token,) = (event for event in events if isinstance(event, Token))
        assert token.text == "Yes"
        assert [(model.tokenizer.piece(id), p) for id, p in token.top_logprobs] == [("Yes", -0.2), ("No", -2.0)]
    assert (events[-1].counts, events[-1].finish_reason, model.info.context) == ((31, 2), "length", 4096)


@pytest.mark.parametrize("how", ["cancel", "stop string"])
def test_stopping_hangs_up_on_a_server_that_is_still_at_work(how):
    control = Control()
    with MockServer([delta("one tw"), delta("o three"), WAIT]) as server:
        for item in ask(server, control, stop=("two",) if how == "stop string" else ()):
            control.cancelled |= how == "cancel" and item == Text("o three")
        assert server.hung_up.wait(60)
    assert (item.text, item.finish_reason) == (("one two three", "cancelled") if how == "cancel" else ("one ", "stop"))


def test_controls_that_cannot_act_say_so():
    control, events = Control(Sampling(dry_multiplier=1, top_k=5)), []
    with MockServer([delta("a"), WAIT, *says("b")]) as server:
        for item in ask(server, control, raw=True, top_logprobs=8):
            events.append(item)
            if item == Text("a"):
                control.sampling, control.end_thinking = Sampling(temperature=2), True
                server.release.set()
        with pytest.raises(ChatuiError, match="cannot go on from the middle"):
            list(ask(server, resume_ids=(1,)))
        loading = []
        load(server.url, LoadOptions(quant="int4"), Monitor(loading.append))
    for words in ("raw mode", "no DRY", "from the next reply", "end its thinking", "no token probabilities"):
        assert notices(events).count(words) == 1
    assert "no effect: quant" in notices(loading)
    assert (server.bodies[0]["top_k"], server.bodies[0]["min_p"], "dry_multiplier" in server.bodies[0]) == (5, 0, False)


def test_a_field_that_the_server_refuses_is_left_out_with_a_notice():
    refusal = (400, {"error": {"message": "Unrecognized request argument supplied: top_k"}})
    with MockServer(refusal, says("ok")) as server:
        server.listing = (404, {})
        events = list(ask(server, Control(Sampling(top_k=5))))
    assert ["top_k" in body for body in server.bodies] == [True, False]
    assert "min_p" not in server.bodies[0]
    assert "refused top_k" in notices(events)
    assert events[-1].text == "ok"


def test_old_turns_are_left_out_of_a_known_context():
    turns = [Message(role, f"{number} " + "word " * 400) for number in range(10) for role in ("user", "assistant")]
    with MockServer() as server:
        events = list(ask(server, messages=(Message("system", "Be brief"), *turns, *HI)))
    (started,), sent = [event for event in events if isinstance(event, Started)], server.bodies[0]["messages"]
    assert 0 < started.left_out < len(turns)
    assert [one["content"] for one in sent] == ["Be brief", *(one.content for one in turns[started.left_out :]), "hi"]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {"error": f"bad key {KEY[:9]}..."}), r"refused the key in LAB_KEY \(HTTP 401\)"),
        ((404, {"error": {"message": "no such model"}}), r"HTTP 404: no such model.*Check the name"),
        ((429, {"detail": "slow down"}, {"Retry-After": "7"}), r"HTTP 429: slow down.*in 7 s"),
        ((400, {"message": "This model's maximum context length is 4096 tokens."}), r"too long.*4096"),
        ((400, {"error": "bad"}), r"refused the request \(HTTP 400: bad\)"),
        ((500, {"error": f"header was Bearer {KEY}"}), r"failed \(HTTP 500: header was Bearer \[key\]\)"),
        ([WAIT], r"sent nothing for 0.3 s"),
        ([b"<html>a login page</html>\n"], r"not OpenAI's format"),
        ([f"data: {{{KEY}\n\n".encode()], r"not OpenAI's format"),
        ([event({"choices": "many"})], r"not OpenAI's format"),
        ([], r"dropped"),
    ],
)
def test_each_fault_has_its_own_message_and_none_holds_the_key(chatui_home, monkeypatch, answer, message):
    monkeypatch.setenv("LAB_KEY", KEY)
    with MockServer(answer) as server:
        add_endpoint(server.url, "LAB_KEY")
        with load(server.url) as model:
            if "nothing" in message:
                object.__setattr__(model._endpoint, "timeout", 0.3)
            with pytest.raises(ChatuiError, match=message) as raised:
                list(model.generate(Request(messages=HI)))
    assert KEY[:9] not in "".join(traceback.format_exception(raised.value))
    assert not isinstance(raised.value, BrokenReply)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (b"", "dropped"),
        (b"da", "dropped"),
        (delta("lost")[:30], "dropped"),
        (b"data: {oops\n\n", "not OpenAI's format"),
        (event({"error": {"message": "out of memory"}}), "broke off with an error: out of memory"),
    ],
)
def test_a_broken_stream_keeps_its_partial_reply(rest, message):
    with (
        MockServer([delta("Once"), delta(" upo"), rest]) as server,
        pytest.raises(BrokenReply, match=message) as raised,
    ):
        assert not any(isinstance(item, Reply) for item in ask(server, stop=("upon",)))
    assert raised.value.reply.text == "Once upo"


def test_a_key_goes_only_to_its_own_endpoint(monkeypatch):
    monkeypatch.setenv("LAB_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with MockServer() as other, MockServer(says("a"), (307, {}, {"Location": f"{other.url}/chat/completions"})) as own:
        monkeypatch.setenv("http_proxy", f"http://{other.host}")
        add_endpoint(own.url, "LAB_KEY")
        list(ask(own))
        with pytest.raises(ChatuiError, match="redirects"):
            list(ask(own))
        assert (set(own.keys), other.keys) == ({f"Bearer {KEY}"}, [])
        list(ask(other))
        load(f"http://{own.host}/another/v1")
    assert set(other.keys) == {None} == {own.keys[-1]}


def test_opening_says_what_is_wrong(monkeypatch):
    with MockServer() as server:
        server.listing = (200, {"data": [{"id": "a"}, {"id": "b"}]})
        with pytest.raises(ChatuiError, match=r"v1#NAME. That server lists a, b"):
            load(server.url)
        server.listing = (401, {})
        with pytest.raises(ChatuiError, match="wants a key"):
            load(server.url)
        add_endpoint(server.url, "UNSET_KEY")
        with pytest.raises(ChatuiError, match="UNSET_KEY, which is not set"):
            load(server.url)
    monkeypatch.setenv("UNSET_KEY", f"{KEY}\nX: y")
    with pytest.raises(ChatuiError, match="line break"):
        load(server.url)
    monkeypatch.setenv("UNSET_KEY", KEY)
    with pytest.raises(ChatuiError, match=r"Cannot reach.*server is running"):
        load(server.url)


def test_endpoints_are_kept_in_the_config_file(chatui_home):
    own = '# mine\n[endpoints.lab]\nurl = "https://Lab:443/v1/"\ntimeout = 5\n'
    write_files(chatui_home, {"config.toml": own.encode()})
    added = add_endpoint("http://box:8000", "$BOX_KEY")
    assert [(one.name, one.url, one.key_env, one.timeout) for one in read_endpoints()] == [
        ("lab", "https://lab/v1", "", 5),
        ("box:8000", "http://box:8000/v1", "BOX_KEY", 120),
    ]
    remove_endpoint(added)
    assert (chatui_home / "config.toml").read_text().strip() == own.strip()


@pytest.mark.parametrize(
    ("lines", "advice"),
    [
        (f'url = "http://lab"\nkey_env = "{KEY}"', "key_env takes the name of an environment variable"),
        (f'url = "http://lab"\nkey_env = ["{KEY}"]', "key_env takes the name of an environment variable"),
        (f'url = "http://lab"\nkey = "{KEY}"', "there is no setting 'key'"),
        ('url = "http://lab"\ntimeout = -1', "timeout is in seconds, and must be a number from 0.1 to 86400"),
        ('url = "http://lab"\ntimeout = true', "timeout is in seconds"),
        ("url = 8000", "it needs a line such as url"),
        ("timeout = 5", "it needs a line such as url"),
    ],
)
def test_a_bad_endpoint_is_named_without_repeating_a_key(chatui_home, lines, advice):
    write_files(chatui_home, {"config.toml": f"[endpoints.lab]\n{lines}".encode()})
    with pytest.raises(ChatuiError, match=rf"\[endpoints.lab\]: {advice}") as raised:
        read_endpoints()
    assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    "address", [f"http://me:{KEY}@box/v1", f"http://box/v1?key={KEY}", f"http://box:{KEY}", "box:80"]
)
def test_an_address_cannot_carry_a_key(address):
    with pytest.raises(ChatuiError) as raised:
        base_url(address)
    assert KEY not in "".join(traceback.format_exception(raised.value))


def test_a_remote_model_has_the_released_members_and_declares_what_it_lacks():
    promises = (Path(__file__).parents[3] / "promises" / "python-names-v1.txt").read_text().splitlines()
    with MockServer() as server, load(server.url) as model:
        assert isinstance(model, Model)
        assert set(promises) <= set(interface.python_names(model))
        assert model.abilities == Ability.THINKING_SWITCH | Ability.REASONING_EFFORT | Ability.PICTURES
        prompt = model.prompt(Request(messages=HI))
        assert json.loads(prompt.text) == [{"role": "user", "content": "hi"}]
        assert len(prompt.ids) == 6
        ids = model.tokenizer.encode(" Unbelievable, no?\n  yes ")
        assert (len(ids), model.tokenizer.decode(ids)) == (7, " Unbelievable, no?\n  yes ")
        model.save_state()
        with pytest.raises(ChatuiError, match="only with a local model"):
            require_local(model)
    with pytest.raises(ChatuiError, match="is closed"):
        list(model.generate(Request(messages=HI)))
