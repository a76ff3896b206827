"""Each dialect through its maker's client, over scripted models."""

import base64
import json

import anthropic
import openai
import pytest

from chatui.app.server import limits
from chatui.engines import ChatuiError, load
from support.pictures import picture_bytes
from support.serving import HI, serving
from support.vision_models import save_seeing

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
FUNCTION = {"name": "tide", "description": "High tide.", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [
    {"type": "function", **FUNCTION},
    {"type": "web_search"},
    {"type": "namespace", "name": "x", "tools": []},
]
MESSAGES_TOOLS = [{"name": "tide", "input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "web_search"}]
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "tide", "arguments": {{"port": "{port}"}}}}\n</tool_call>' for port in ("Brest", "Cork")
)
TURN = f"<think>Hm é.</think>Let me see.\n{CALLS}"
PORTS = [{"port": "Brest"}, {"port": "Cork"}]
ROUTES = "chat/completions", "responses", "messages"


def chat(server, stream, **fields):
    fields = {"model": "scripted", "messages": HI} | fields
    if not stream:
        return server.openai.chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def respond(server, stream, **fields):
    if not stream:
        return server.openai.responses.create(model="scripted", **fields)
    with server.openai.responses.stream(model="scripted", **fields) as events:
        seen = list(events)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    return seen[-1].response


def message(server, stream, **fields):
    fields = {"model": "scripted", "max_tokens": 999, "messages": HI} | fields
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def summary(request):
    return [(one.role, one.content, one.reasoning, [c.arguments for c in one.tool_calls]) for one in request.messages]


AFTER_CALLS = [("user", "hi", "", []), ("assistant", "Let me see.", "Hm é.", PORTS), *[("tool", "14:20", "", [])] * 2]
both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_chat_gives_reasoning_and_calls_and_takes_them_back(stream):
    with serving(TURN, "Done.", parallel=2) as server:
        (choice,) = chat(server, stream, tools=CHAT_TOOLS).choices
        said = choice.message
        assert (said.reasoning_content, said.content, choice.finish_reason) == ("Hm é.", "Let me see.", "tool_calls")
        assert [json.loads(call.function.arguments) for call in said.tool_calls] == PORTS
        results = [{"role": "tool", "tool_call_id": call.id, "content": "14:20"} for call in said.tool_calls]
        reply = chat(server, stream, tools=CHAT_TOOLS, messages=[*HI, said.model_dump(), *results])
        assert summary(server.request) == AFTER_CALLS
        usage = reply.usage
        assert usage.completion_tokens == 5 and 300 < usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens


@both_ways
def test_responses_give_reasoning_and_calls_and_take_them_back(stream):
    with serving(TURN, "Done.", parallel=2) as server:
        first = respond(server, stream, input="hi", tools=RESPONSES_TOOLS)
        thought, _, *calls = first.output
        assert (thought.content[0].text, first.output_text, first.status) == ("Hm é.", "Let me see.", "completed")
        assert [json.loads(call.arguments) for call in calls] == PORTS
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "14:20"} for call in calls]
        earlier = [item.model_dump() for item in first.output]
        second = respond(server, stream, input=[*HI, *earlier, *results], tools=RESPONSES_TOOLS, max_output_tokens=3)
        assert summary(server.request) == AFTER_CALLS and "not functions" in server.told[0]
        assert (second.output_text, second.incomplete_details.reason) == ("Don", "max_output_tokens")
        assert (
            second.usage.input_tokens_details.cached_tokens > 300 and first.usage.output_tokens_details.reasoning_tokens
        )


@both_ways
def test_messages_give_reasoning_and_calls_and_take_them_back(stream):
    with serving(TURN, "Done. More", parallel=2) as server:
        first = message(server, stream, tools=MESSAGES_TOOLS, thinking={"type": "adaptive"})
        thought, text, *calls = first.content
        assert (thought.thinking, text.text, first.stop_reason) == ("Hm é.", "Let me see.", "tool_use")
        assert [call.input for call in calls] == PORTS
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "14:20"} for call in calls]
        turns = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        second = message(server, stream, tools=MESSAGES_TOOLS, messages=turns, stop_sequences=["x", " M"])
        assert summary(server.request) == AFTER_CALLS
        assert (second.content[0].text, second.stop_reason, second.stop_sequence) == ("Done.", "stop_sequence", " M")
        counted = server.anthropic.messages.count_tokens(model="scripted", messages=turns, tools=MESSAGES_TOOLS)
        assert second.usage.cache_read_input_tokens == counted.input_tokens - second.usage.input_tokens > 300


@both_ways
def test_a_call_that_is_cut_short_ends_with_length_and_one_call_can_be_the_limit(stream):
    with serving(CALLS) as server:
        assert chat(server, stream, tools=CHAT_TOOLS, max_completion_tokens=30).choices[0].finish_reason == "length"
        (choice,) = chat(server, stream, tools=CHAT_TOOLS, parallel_tool_calls=False).choices
        assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")
        assert not chat(server, stream, tools=CHAT_TOOLS, tool_choice="none").choices[0].message.tool_calls


@both_ways
def test_messages_go_on_from_a_prefill_and_keep_to_a_thinking_budget(stream):
    with serving("1}", "<think>" + "m" * 99) as server:
        begun = message(server, stream, messages=[*HI, {"role": "assistant", "content": '{"a": '}])
        assert (begun.content[0].text, begun.usage.output_tokens) == ("1}", 2)
        assert bytes(server.model.engine.ids[-8:]) == b'{"a": 1}'
        thought = message(server, stream, thinking={"type": "enabled", "budget_tokens": 20}).content[0]
        assert thought.thinking == "m" * 13


def test_leading_system_messages_merge_and_later_ones_stay_in_place():
    blocks = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1f", "Be brief.")]
    late = {"role": "system", "content": "Late."}
    with serving("ok", settings={"system": "Default."}) as server:
        server.post("messages", system=blocks, messages=[*HI, late])
        assert [one[:2] for one in summary(server.request)] == [
            ("system", "Be brief."),
            ("user", "hi"),
            ("user", "Late."),
        ]
        server.post("responses", instructions="A", input=[{"role": "developer", "content": "B"}, *HI])
        assert server.request.messages[0].content == "A\n\nB"
        server.post()
        assert server.request.messages[0].content == "Default."


@both_ways
def test_an_overflow_is_the_error_that_agents_know_and_nothing_is_cut(stream):
    turns = [{"role": role, "content": "x" * 90} for role in ("user", "assistant", "user")]
    with serving("ok", context=256) as server:
        for ask in (lambda: chat(server, stream, messages=turns), lambda: respond(server, stream, input=turns)):
            with pytest.raises(openai.BadRequestError) as caught:
                ask()
            assert caught.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 3\d\d tokens > 255 maximum"):
            message(server, stream, messages=turns)
        assert server.anthropic.messages.count_tokens(model="scripted", messages=turns).input_tokens > 300
        assert server.post("completions", prompt=[65] * 256).json()["error"]["code"] == "context_length_exceeded"
        assert not server.model.engine.feeds


@pytest.mark.parametrize("route", [*ROUTES, "completions"])
def test_a_long_prompt_sends_real_events(route, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_S", 0.02)
    with serving("§", gated=True) as server:
        events = server.events(route, input="hi", prompt="hi")
        waiting = [next(events) for _ in range(6)]
        server.model.engine.allow_all()
        assert "§" not in str(waiting) and "§" in str(list(events))


def test_a_failure_in_a_stream_keeps_its_text_and_reaches_each_client():
    with serving(["part", ChatuiError("It broke.")]) as server:
        with pytest.raises(openai.APIError, match="It broke"):
            chat(server, stream=True)
        with pytest.raises(anthropic.APIStatusError, match="It broke"):
            message(server, stream=True)
        failed = respond(server, stream=True, input="hi")
        assert (failed.status, failed.error.code, failed.output_text) == ("failed", "model_failed", "part")
        assert server.post().status_code == 500


def test_pictures_reach_the_model_in_each_dialect(tmp_path):
    save_seeing(tmp_path / "seeing", "gemma4")
    data = base64.b64encode(picture_bytes()).decode()
    url = f"data:image/png;base64,{data}"
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    parts = {"chat/completions": {"type": "image_url", "image_url": {"url": url}}, "messages": image}
    parts["responses"] = {"type": "input_image", "image_url": url}
    with serving(loader=load, preload=str(tmp_path / "seeing")) as server:
        for route, part in parts.items():
            turns = [{"role": "user", "content": [part]}]
            assert server.post(route, messages=turns, input=turns, max_tokens=1, max_output_tokens=1).is_success
            assert server.exchanges[-1].prompt_tokens == 60 + 3
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [image]}]}
        assert server.post("messages", messages=[*HI, call, result], max_tokens=1).is_success
        assert [len(one.pictures) for one in server.request.messages] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("chat/completions", {"messages": "hi"}, "$.messages"),
        ("chat/completions", {"messages": []}, "no message"),
        ("chat/completions", {"messages": [{"role": "king", "content": "x"}]}, "role must be"),
        ("chat/completions", {"temperature": 9}, "temperature must be"),
        ("chat/completions", {"max_tokens": 0}, "max_tokens must be"),
        ("chat/completions", {"n": 0}, "1 to 64"),
        ("chat/completions", {"n": 65}, "1 to 64"),
        ("chat/completions", {"logit_bias": {"1": 5}}, "logit_bias"),
        ("chat/completions", {"logprobs": True, "top_logprobs": 21}, "0 to 20"),
        ("chat/completions", {"tool_choice": "required"}, "no tools"),
        ("chat/completions", {"tools": CHAT_TOOLS, "tool_choice": {"function": {"name": "x"}}}, "not among"),
        ("chat/completions", {"response_format": {"type": "json_schema", "schema": {"not": {}, "if": {}}}}, "if"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        ("completions", {"prompt": [10**12]}, "outside the model's vocabulary"),
        ("completions", {"prompt": [-1]}, "outside the model's vocabulary"),
        ("completions", {"prompt": [1, "a"]}, "prompt must be"),
        ("completions", {"prompt": []}, "empty"),
        ("responses", {"input": "hi", "previous_response_id": "resp_1"}, "stores no responses"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "Base64"),
    ],
)
def test_a_bad_request_gets_its_cause(route, body, cause):
    with serving("ok") as server:
        answer = server.post(route, **body)
        assert answer.status_code == 400 and cause in answer.json()["error"]["message"]
