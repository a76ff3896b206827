import threading
from pathlib import Path

import numpy as np

from chatui.app.store import Store
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Progress
from support.app_driver import chat_app, prompt_of, stored_chats, stored_draft
from support.scripted import VOCAB_SIZE, scripted_model

STRICT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant] "
)


def slow_loader(release, *replies):
    def load(name, options, monitor):
        while not release.wait(0.01):
            monitor.report(Progress("Downloading", 25_000_000, 100_000_000, "bytes"))
        return scripted_model(*replies, name=name)

    return load


async def test_a_reply_streams_and_the_status_line_describes_it():
    async with chat_app("Hello **there**", gated=True) as app:
        await app.send("hi")
        app.engine.allow(5)
        await app.see("Hello")
        assert "there" not in app.text
        app.engine.allow_all()
        await app.idle()
        assert "Hello there" in app.text
        generation = app.last.generation
        assert "scripted · cpu · fp32" in app.lines[-2]
        assert "tok/s" in app.lines[-2]
        assert f"{generation.prompt_tokens + 15}/4,096" in app.lines[-2]


async def test_the_message_is_saved_before_the_model_starts_and_the_reply_while_it_runs():
    async with chat_app("abcdef", gated=True) as app:
        await app.send("first")
        assert stored_chats()[0].branch()[0].content == "first"
        assert app.engine.feeds == []
        app.engine.allow(3)
        await app.until(lambda: stored_chats()[0].branch()[-1].content == "abc")
        assert stored_chats()[0].branch()[-1].generation.ending == "interrupted"


async def test_a_message_sent_during_a_load_is_held_until_the_model_is_ready():
    release = threading.Event()
    async with chat_app(loader=slow_loader(release, "ready"), wait=False) as app:
        await app.see("25 MB of 100 MB")
        await app.send("early")
        assert "early · waits for the model" in app.text
        assert stored_draft() == "early"
        release.set()
        await app.idle()
        assert app.contents == ["early", "ready"]
        assert stored_draft() == ""


async def test_a_message_sent_during_a_reply_is_queued():
    async with chat_app("one", "two", gated=True) as app:
        await app.send("a")
        await app.send("b")
        assert "b · waits for the reply" in app.text
        app.engine.allow_all()
        await app.idle()
        assert app.contents == ["a", "one", "b", "two"]


async def test_case_7_a_strict_template_and_a_reply_stopped_before_its_first_token():
    async with chat_app("fine", template=STRICT_TEMPLATE, flags={"system": "Be brief"}, gated=True) as app:
        await app.send("one")
        await app.until(lambda: app.session.reply.started)
        assert "system" in app.session.notes[0].text
        assert app.session.notes[0].text in app.words
        await app.press("escape")
        app.engine.allow_all()
        await app.say("two")
        assert prompt_of(app.engine).startswith("[user] Be brief")
    (chat,) = stored_chats()
    assert chat.system == "Be brief"
    assert [(message.role, message.content) for message in chat.branch()] == [
        ("user", "one"),
        ("assistant", ""),
        ("user", "two"),
        ("assistant", "fine"),
    ]


async def test_case_8_old_turns_are_left_out_visibly_and_an_oversized_message_is_refused():
    async with chat_app("ok", context=256, flags={"system": "Be kind"}, size=(80, 60)) as app:
        for number in range(8):
            await app.say(f"message number {number}")
        prompt = prompt_of(app.engine)
        assert "Be kind" in prompt
        first_kept = next(number for number in range(8) if f"number {number}" in prompt)
        assert first_kept > 0
        edge = app.find(f"context begins here · {2 * first_kept} earlier messages")[1]
        assert f"message number {first_kept}" in app.lines[edge + 2]

        await app.paste("x" * 300)
        await app.say("")
        assert "256" in app.session.notes[0].text
        assert app.session.notes[0].text in app.words
        assert app.draft == "x" * 300
        assert len(app.contents) == 16
    assert len(stored_chats()[0].messages) == 16


async def test_a_refused_first_message_leaves_no_chat_behind():
    async with chat_app("ok", context=64) as app:
        await app.say("x" * 100)
        assert app.draft == "x" * 100
    assert stored_chats() == []
    with Store.open() as store:
        assert store.draft(None).text == "x" * 100


async def test_a_reply_that_fills_the_context_is_marked():
    async with chat_app("y" * 200, context=64) as app:
        await app.say("hi")
        assert "cut short: the context is full" in app.text


async def test_case_23_stop_during_a_load(other_model):
    release = threading.Event()
    async with chat_app(loader=slow_loader(release, "new"), wait=False) as app:
        await app.send("held")
        await app.press("escape")
        assert not app.session.busy
        assert app.draft == "held"
        release.set()
        await app.press("enter")
        await app.pick(other_model)
        assert app.contents == ["held", "new"]
        assert app.last.generation.model == other_model


async def test_case_23_stop_while_the_prompt_is_read():
    async with chat_app("new", gated=True, chunk_tokens=8) as app:
        await app.send("a long prompt " * 10)
        app.engine.allow(2)
        await app.see("Reading the prompt ━")
        await app.press("ctrl+c")
        assert "■ stopped" in app.text
        app.engine.allow_all()
        await app.say("next")
        assert app.contents[1:] == ["", "next", "new"]


async def test_case_23_stop_during_a_reply_and_send_at_once():
    async with chat_app("OLD TEXT", "new", gated=True) as app:
        await app.send("a")
        app.engine.allow(3)
        await app.see("OLD")
        await app.press("escape", "b", "enter")
        assert "■ stopped" in app.text
        app.engine.allow_all()
        await app.idle()
        assert "TEXT" not in prompt_of(app.engine)
    branch = stored_chats()[0].branch()
    assert [message.content for message in branch] == ["a", "OLD", "b", "new"]
    assert branch[1].generation.ending == "cancelled"


async def test_a_fault_in_a_reply_keeps_its_text_and_the_app():
    async with chat_app(["so far", np.full(VOCAB_SIZE, np.nan, np.float32)], "better") as app:
        await app.say("a")
        assert "cut short by an error" in app.text
        assert "NaN" in app.text
        await app.say("b")
        assert app.contents == ["a", "so far", "b", "better"]


async def test_a_failed_load_gives_one_message_keeps_the_draft_and_brings_the_last_model_back(other_model):
    def load(name, options, monitor):
        if name == other_model:
            raise ChatuiError("There is no such model.")
        return scripted_model("ok", name=name)

    async with chat_app(loader=load) as app:
        await app.type("my draft")
        await app.press("ctrl+l")
        await app.pick(other_model)
        assert app.text.count("There is no such model.") == 1
        assert app.draft == "my draft"
        assert app.session.slot.model.name == app.session.store.preferences.last_model == "scripted"


async def test_real_faults_in_a_model_folder_are_named(other_model):
    from chatui.engines.worker import load_model

    Path(other_model, "tokenizer.json").write_text("{ not json")
    async with chat_app(model="./missing", loader=load_model, size=(200, 24)) as app:
        assert "There is no file or folder at ./missing" in app.words
        await app.send("kept")
        await app.pick(other_model)
        assert "tokenizer.json" in app.session.notes[-1].text
        assert app.draft == "kept"
