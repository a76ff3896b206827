"""Tools, schemas and regexes on a server."""

import pytest

from chatui.engines import ChatuiError, Message, Tool, ToolCall, load
from support.mock_server import DONE, MockServer, delta
from support.scripted import generate

TOOLS = [Tool("f", "Does it.", {"properties": {"a": {"type": "integer"}}})]
CALLS = (ToolCall("f", {"a": 1}), ToolCall("f", {"a": 2}))


def piece(arguments, name=None, **more):
    return delta(tool_calls=[{**more, "function": {"name": name, "arguments": arguments}}])


@pytest.mark.parametrize(
    "pieces",
    [
        [
            piece('{"a"', "f", index=0, id="x"),
            piece("{", "f", index=1, id="y"),
            piece(": 1}", index=0),
            piece('"a": 2}', index=1),
        ],
        [piece('{"a": 1}', "f", index=0, id="x"), piece('{"a": 2}', "f", index=0, id="y")],
        [piece({"a": 1}, "f", id="x"), piece('{"a":', "f", id="y"), piece("2}")],
    ],
    ids=["interleaved", "one index", "no index"],
)
def test_calls_are_joined_and_go_back_with_their_results(pieces):
    with MockServer([*pieces, delta(finish="tool_calls"), DONE]) as server, load(f"{server.url}#org/big") as model:
        events = generate(model, tools=TOOLS)
        reply = events[-1]
        assert reply.tool_calls == CALLS == tuple(event for event in events if isinstance(event, ToolCall))
        generate(model, [Message("user", "hi"), reply.message, Message("tool", "1", tool_call_id="x")], tools=TOOLS)
    _, called, result = server.bodies[-1]["messages"]
    assert called["tool_calls"][1] == {
        "id": "y",
        "type": "function",
        "function": {"name": "f", "arguments": '{"a": 2}'},
    }
    assert result == {"role": "tool", "content": "1", "tool_call_id": "x"}
    assert server.bodies[0]["tools"][0]["function"]["description"] == "Does it."


def test_a_call_that_is_cut_short_stays_text():
    answer = [piece('{"a": ', "f", index=0), delta(finish="length"), DONE]
    with MockServer(answer) as server, load(f"{server.url}#org/big") as model:
        reply = generate(model, tools=TOOLS)[-1]
    assert (reply.tool_calls, reply.text.strip()) == ((), 'f({"a":')


def test_a_refused_schema_is_never_left_out_and_a_regex_needs_a_server_that_takes_one():
    refusal = (400, {"error": {"message": "response_format is not supported"}})
    with MockServer(refusal) as server:
        with load(f"{server.url}#org/big") as model, pytest.raises(ChatuiError, match="response_format"):
            generate(model, schema={"type": "integer"})
        assert all(body["response_format"]["json_schema"]["schema"] == {"type": "integer"} for body in server.bodies)
        server.listing = (200, {"data": [{"id": "org/big", "owned_by": "llamacpp"}]})
        with load(f"{server.url}#org/big") as model, pytest.raises(ChatuiError, match="takes no regex"):
            generate(model, regex="a")
