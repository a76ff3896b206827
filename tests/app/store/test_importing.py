"""Other programs' exports. Those written here follow their makers' sources and published samples.

`exports/` has the real output of llm 0.36 and of Open WebUI 0.12.4 (with a shorter path for its upload).
"""

import html
import json
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from chatui.app.importing.entries import entries_in
from chatui.app.importing.importer import import_chats
from chatui.app.store import Store
from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.core.progress import Monitor
from support.app_driver import stored_chats

EXPORTS = Path(__file__).with_name("exports")
BEGAN = 1_750_000_000
TIDE = [
    ("user", "When is high tide?", "", []),
    ("assistant", "", "I need the table.", [("tides", {"port": "Hull"}, "done", "14:20")]),
    ("assistant", "At twenty past two.", "", []),
]


def chatgpt(key="tide", more=()):
    def node(parent, role, content, **fields):
        return {"parent": parent, "message": {"author": {"role": role}, "content": content, **fields}}

    def text(words):
        return {"content_type": "text", "parts": [words]}

    slug = {"metadata": {"model_slug": "gpt-5"}}
    mapping = {
        "root": {"parent": None, "message": None},
        "system": node("root", "system", text("")),
        "context": node("system", "user", {"content_type": "user_editable_context", "user_instructions": "Be brief"}),
        "ask": node("context", "user", text("When is high tide?"), create_time=BEGAN + 1),
        "first": node("ask", "assistant", text("No idea."), **slug),
        "thought": node(
            "ask", "assistant", {"content_type": "thoughts", "thoughts": [{"content": "I need the table."}]}
        ),
        "recap": node("thought", "assistant", {"content_type": "reasoning_recap", "content": "Thought for 2s"}),
        "call": node("recap", "assistant", {"content_type": "code", "text": '{"port": "Hull"}'}, recipient="tides"),
        "result": node("call", "tool", {"content_type": "execution_output", "text": "14:20"}),
        "answer": node("result", "assistant", text("At twenty past two. \ue200cite\ue202turn0\ue201"), **slug),
    }
    for words in more:
        mapping[words] = node(next(reversed(mapping)), "user", text(words))
    times = {"create_time": BEGAN, "update_time": BEGAN + 60 + len(more)}
    return {"id": key, "title": "Tides", "current_node": next(reversed(mapping)), "mapping": mapping, **times}


def claude():
    def message(key, parent, sender, *content):
        return {"uuid": key, "parent_message_uuid": parent, "sender": sender, "content": list(content)}

    messages = [
        message("a", "00000000-0000-4000-8000-000000000000", "human", {"type": "text", "text": "When is high tide?"}),
        message("b", "a", "assistant", {"type": "text", "text": "No idea."}),
        message(
            "c",
            "a",
            "assistant",
            {"type": "thinking", "thinking": "I need the table."},
            {"type": "tool_use", "name": "tides", "input": {"port": "Hull"}},
            {"type": "tool_result", "name": "tides", "content": [{"type": "text", "text": "14:20"}]},
            {"type": "text", "text": "At twenty past two."},
        ),
    ]
    times = {"created_at": "2025-06-15T15:06:40Z", "updated_at": "2025-06-15T15:07:40.000000Z"}
    return {"uuid": "u", "name": "Tides", "chat_messages": messages, **times}


def open_webui(with_output=False):
    arguments = html.escape(json.dumps(json.dumps({"port": "Hull"})))
    reply = {
        "content": '<details type="reasoning" done="true">\n<summary>Thought</summary>\n'
        "&gt; I need the table.\n</details>\n"
        f'<details type="tool_calls" done="true" id="t" name="tides" arguments="{arguments}" '
        'result="&quot;14:20&quot;">'
        "\n<summary>Tool Executed</summary>\n</details>\nAt twenty past two."
    }
    if with_output:
        reply["output"] = [
            {"type": "reasoning", "content": [{"type": "output_text", "text": "I need the table."}]},
            {"type": "function_call", "call_id": "t", "name": "tides", "arguments": '{"port": "Hull"}'},
            {"type": "function_call_output", "call_id": "t", "output": [{"type": "input_text", "text": "14:20"}]},
            {"type": "message", "content": [{"type": "output_text", "text": "At twenty past two."}]},
        ]
    messages = {
        "c": {"role": "assistant", "parentId": "a", "model": "qwen3", **reply},
        "a": {"role": "user", "parentId": None, "content": "When is high tide?", "timestamp": BEGAN},
        "b": {"role": "assistant", "parentId": "a", "content": "No idea."},
    }
    chat = {"title": "Tides", "params": {"system": "Be brief"}, "history": {"currentId": "c", "messages": messages}}
    return {"chat": chat, "created_at": BEGAN, "updated_at": BEGAN + 60}


def lm_studio():
    def block(*content, **more):
        return {"type": "contentBlock", "content": list(content), **more}

    def text(words):
        return {"type": "text", "text": words}

    steps = [
        block(text("I need "), text("the table."), style={"type": "thinking"}),
        block({"type": "toolCallRequest", "callId": 7, "name": "tides", "parameters": {"port": "Hull"}}),
        {"type": "toolStatus", "callId": 7},
        block({"type": "toolCallResult", "callId": 7, "content": "14:20"}),
        block(text("At twenty past two.")),
        {"type": "debugInfoBlock", "debugInfo": "Conversation naming technique"},
    ]
    replies = [{"role": "assistant", "steps": each} for each in (steps, [block(text("No idea."))])]
    messages = [{"versions": [{"role": "user", "content": [text("When is high tide?")]}]}, {"versions": replies}]
    times = {"createdAt": 1000 * BEGAN, "assistantLastMessagedAt": 1000 * (BEGAN + 60)}
    return {"name": "Tides", "systemPrompt": "Be brief", "messages": messages, **times}


def sharegpt():
    turns = [("human", "When is high tide?"), ("function_call", '{"name": "tides", "arguments": {"port": "Hull"}}')]
    turns += [("observation", "14:20"), ("gpt", "<think>\nEasy.\n</think>\n\nAt twenty past two.")]
    return {"system": "Be brief", "conversations": [{"from": role, "value": text} for role, text in turns]}


def turns(chat):
    return [
        (
            one.role,
            one.content,
            one.reasoning,
            [(call.name, call.arguments, call.outcome, call.result) for call in one.calls],
        )
        for one in chat.branch()
    ]


@pytest.fixture
def bring(tmp_path):
    def run(content, monitor=None):
        path = content
        if not isinstance(content, Path):
            (path := tmp_path / "export.json").write_text(content if isinstance(content, str) else json.dumps(content))
        with Store.open() as store:
            return import_chats(store, path, monitor)

    return run


@pytest.mark.parametrize(
    ("export", "system"),
    [([chatgpt()], "Be brief"), ([claude()], ""), (lm_studio(), "Be brief")]
    + [([open_webui(with_output)], "Be brief") for with_output in (False, True)],
    ids=["ChatGPT", "Claude", "LM Studio", "Open WebUI", "Open WebUI's output"],
)
def test_dates_branches_reasoning_and_calls_are_kept_and_never_doubled(export, system, bring):
    first, again = bring(export), bring(export)
    (chat,) = stored_chats()
    assert (first.new, again.new, again.extended, again.ids) == (1, 0, 0, [chat.id])
    assert (chat.title, chat.system, chat.created, chat.updated) == ("Tides", system, BEGAN, BEGAN + 60)
    assert turns(chat) == TIDE and chat.model is None
    assert sorted(one.content for one in chat.children(chat.branch()[0].id)) == ["", "No idea."]
    assert all(BEGAN <= one.created <= BEGAN + 60 for one in chat.messages.values())


@pytest.mark.parametrize(
    ("export", "pin"),
    [(chatgpt, {"pinned_time": BEGAN}), (open_webui, {"pinned": True}), (lm_studio, {"pinned": True})],
)
def test_a_pin_comes_along_once(export, pin, bring):
    bring([claude()])
    (chat_id,) = bring([export() | pin]).ids
    with Store.open() as store:
        assert store.preferences.pinned() == [chat_id]
        store.preferences.toggle_pin(chat_id)
        bring([export() | pin])
        assert store.preferences.pinned() == []


def test_chats_that_were_deleted_or_never_begun_are_counted_and_left_out(bring):
    blank = {"uuid": "m", "sender": "human", "text": "", "content": [{"text": ""}], "files": [{"file_name": ""}]}
    empty = [{"uuid": "deleted", "name": "", "chat_messages": [blank]}, {"uuid": "new", "chat_messages": []}]
    assert str(bring([*empty, claude()])) == "Imported 1 chat. Left out 2 empty chats."
    assert [chat.title for chat in stored_chats()] == ["Tides"]
    with pytest.raises(ChatuiError, match="holds no messages"):
        bring(empty)


def test_chatgpt_s_wrapper_hidden_instructions_failed_calls_and_old_citations(bring):
    export = chatgpt()
    messages = {name: node["message"] for name, node in export["mapping"].items()}
    messages["system"]["content"]["parts"] = ["You are ChatGPT."]
    messages["system"]["metadata"] = {"is_visually_hidden_from_conversation": True}
    messages["result"]["content"] = {"content_type": "system_error", "text": "Timed out"}
    messages["answer"]["content"]["parts"] = ["【Note】At two.【13†source】【4:0†tides.pdf】"]
    bring({"conversations": [export]})
    (chat,) = stored_chats()
    _, asking, answer = chat.branch()
    assert (chat.system, answer.content) == ("Be brief", "【Note】At two.")
    assert [(one.outcome, one.result) for one in asking.calls] == [("failed", "Timed out")]


def test_lm_studio_s_steps_give_the_date_the_model_and_each_call_s_outcome(bring):
    export = lm_studio() | {"name": "Untitled"}
    export["perChatPredictionConfig"] = {"fields": [{"key": "llm.prediction.systemPrompt", "value": "Be kind"}]}
    thinking, _, status, result, *_ = export["messages"][1]["versions"][0]["steps"]
    thinking |= {"stepIdentifier": f"{1000 * (BEGAN + 30)}-0.52", "genInfo": {"identifier": "qwen3-8b"}}
    status["statusState"] = {"status": {"type": "toolCallFailed", "error": "No such port"}}
    result["content"][0]["content"] = json.dumps([{"type": "text", "text": "No such port"}])
    bring(export)
    (chat,) = stored_chats()
    reply = chat.branch()[1]
    assert (chat.title, chat.system) == ("When is high tide?", "Be kind")
    assert (reply.created, reply.speaker) == (BEGAN + 30, "qwen3-8b")
    assert [(one.outcome, one.result) for one in reply.calls] == [("failed", "No such port")]


def test_open_webui_s_refused_calls_code_and_files(bring):
    export = open_webui(with_output=True)
    messages = export["chat"]["history"]["messages"]
    messages["a"]["files"] = [{"name": "tides.txt", "url": "f1", "file": {"data": {"content": "Hull 14:20"}}}]
    output = messages["c"]["output"]
    output[2] |= {"status": "rejected", "output": [{"type": "input_image", "image_url": "data:image/png;base64,AA"}]}
    output.insert(
        3, {"type": "open_webui:code_interpreter", "code": "print(2)", "output": {"stdout": "2", "stderr": ""}}
    )
    bring([export])
    (chat,) = stored_chats()
    assert [(file.name, file.text) for file in chat.branch()[0].attachments] == [("tides.txt", "Hull 14:20")]
    assert [call for turn in turns(chat) for call in turn[3]] == [
        ("tides", {"port": "Hull"}, "refused", "(A picture was not imported.)"),
        ("code_interpreter", {"code": "print(2)"}, "done", "2"),
    ]


def test_open_webui_s_own_export(bring):
    bring(EXPORTS / "open-webui.jsonl")
    (chat,) = stored_chats()
    failed = ("tides", {"port": "Hull"}, "failed", 'Error: Tool "tides" not found.')
    thanks = [("user", "Thanks", "", []), ("assistant", "You are welcome.", "", [])]
    assert turns(chat) == [TIDE[0], ("assistant", "", "I need the table.", [failed]), TIDE[2], *thanks]
    assert [(file.name, file.text) for file in chat.branch()[3].attachments] == [("tides.txt", "Hull 14:20")]
    assert [one.content for one in chat.children(chat.branch()[0].id)] == ["No idea.", ""]
    assert (chat.title, chat.created, chat.branch()[-1].speaker) == ("Tides", 1798709621, "tide-model")


def test_llm_s_own_log(bring):
    rows = json.loads((EXPORTS / "llm-logs.json").read_text())
    bring(rows[:1])
    bring(rows[::-1])
    (chat,) = stored_chats()
    assert turns(chat) == [*TIDE, ("user", "Thanks", "", []), ("assistant", "You are welcome.", "", [])]
    assert (chat.system, chat.branch()[-1].speaker) == ("Be brief", "tide-model")


def test_sharegpt_as_json_lines_with_a_damaged_line(bring):
    other = {"messages": [{"role": "user", "content": "Hi"}]}
    imported = bring("\n".join([json.dumps(sharegpt()), '{"conversations": [', json.dumps(other)]))
    assert (imported.new, len(imported.skipped)) == (2, 1) and "entry 2" in str(imported)
    chat = next(chat for chat in stored_chats() if chat.system)
    assert turns(chat) == [TIDE[0], ("assistant", "", "", TIDE[1][3]), ("assistant", TIDE[2][1], "Easy.", [])]


def test_json_lines_of_messages_are_one_chat(bring):
    bring('{"role": "user", "content": "Is 91 prime?"}\n{"role": "assistant", "content": "No."}\n')
    assert [turn[1] for turn in turns(*stored_chats())] == ["Is 91 prime?", "No."]


def test_a_later_export_adds_only_what_is_new_and_keeps_the_user_s_title(bring):
    (chat_id,) = bring([chatgpt()]).ids
    with Store.open() as store:
        store.rename(chat_id, "Mine")
    imported = bring([chatgpt(more=["And low tide?"]), chatgpt("another")])
    assert (imported.new, imported.extended) == (1, 1)
    chat = next(chat for chat in stored_chats() if chat.id == chat_id)
    assert chat.title == "Mine" and turns(chat) == [*TIDE, ("user", "And low tide?", "", [])]


@pytest.mark.parametrize("zipped", [False, True])
def test_a_whole_export_counts_what_it_skips_and_passes_over_other_files(zipped, bring, tmp_path):
    entries = [{"id": "p1", "title": "A project"}, chatgpt(), chatgpt("cut") | {"title": "\ud83d"}, chatgpt("b")]
    files = {"conversations.json": entries, "user.json": {"id": "me"}, "feedback.json": [], "lm/1.json": lm_studio()}
    with zipfile.ZipFile(archive := tmp_path / "export.zip", "w") as written:
        for name, content in files.items():
            written.writestr(name, json.dumps(content))
        written.writestr("chat.html", "<html>")
        written.extractall(tmp_path / "folder")
    imported = bring(archive if zipped else tmp_path / "folder")
    assert (imported.new, len(imported.skipped)) == (3, 2)
    assert str(imported).startswith("Imported 3 chats. Skipped 2") and "lone surrogate" in str(imported)


@pytest.mark.parametrize("export", [chatgpt, claude, open_webui, lm_studio])
def test_an_unknown_role_is_not_taken_for_the_assistant(export, bring):
    with pytest.raises(ChatuiError, match="'narrator'"):
        bring(json.dumps([export()]).replace('"user"', '"narrator"').replace('"human"', '"narrator"'))


def test_a_zip_that_is_cut_short_is_one_message(bring, tmp_path):
    (path := tmp_path / "export.zip").write_bytes(b"PK\3\4" + bytes(100))
    with pytest.raises(ChatuiError, match="cut short"):
        bring(path)


def test_a_stopped_import_goes_on_where_it_stopped(bring):
    def stop_after_a_batch(event):
        if event.stage == "Importing" and event.done:
            raise Cancelled

    export = [chatgpt(str(number)) for number in range(250)]
    with pytest.raises(Cancelled):
        bring(export, Monitor(stop_after_a_batch))
    assert bring(export).new == 150 and len(stored_chats()) == 250


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*path, key))


@given(data=st.data())
@settings(max_examples=400, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
def test_no_damaged_field_gives_anything_but_a_chat_or_a_cause(data):
    export = [data.draw(st.sampled_from([chatgpt, claude, open_webui, lm_studio, sharegpt]))()]
    *path, key = data.draw(st.sampled_from(list(places_in(export))[1:]))
    holder = export
    for step in path:
        holder = holder[step]
    holder[key] = data.draw(
        st.sampled_from([None, -1, 1e300, 10**30, "", "a", "ask", [], {}, [None], {"text": 1}, True])
    )
    for entry in entries_in(json.dumps(export)):
        try:
            chat = entry()
        except ChatuiError as error:
            assert str(error)
        else:
            assert chat.branch() and 0 < chat.updated < 1e11
