"""A reply goes on when the user leaves its chat."""

import pytest

from chatui.engines.core.errors import ChatuiError
from support.app_driver import chat_app, stored_chats, stored_draft

LONG = "x" * 300


def stored(title):
    return next(chat for chat in stored_chats() if chat.title == title)


async def leave_a_running_reply(app):
    await app.send("first")
    await app.step_until(lambda: app.last.content)
    await app.press("ctrl+n")
    assert "1 chat replying" in app.text


async def go_back(app):
    await app.press("ctrl+o", *"first")
    await app.until(lambda: "❯ first" in app.text)
    await app.press("enter")
    assert app.contents[0] == "first"


async def test_two_chats_reply_at_once():
    async with chat_app(LONG, "quick", parallel=4, gated=True) as app:
        await leave_a_running_reply(app)
        await app.send("second")
        await app.step_until(lambda: app.last.generation.ending == "stop")
        assert app.contents == ["second", "quick"] and "1 chat replying" in app.text
        app.engine.allow_all()
        await app.see("1 chat finished")
        assert "The reply in “first” finished." in app.words
        assert stored("first").branch()[-1].content == LONG
        await go_back(app)
        assert app.contents == ["first", LONG] and "chat finished" not in app.text


async def test_going_back_shows_the_reply_as_it_streams():
    async with chat_app(LONG, parallel=4, gated=True) as app:
        await leave_a_running_reply(app)
        await app.press("ctrl+o")
        assert "replying" in app.lines[app.find("first")[1]]
        await app.press("enter")
        assert app.session.reply.message is app.last
        app.engine.allow_all()
        await app.idle()
        assert app.contents == ["first", LONG]


async def test_stopping_and_sliders_reach_only_the_chat_in_view():
    async with chat_app(LONG, parallel=4, gated=True) as app:
        await leave_a_running_reply(app)
        await app.send("second")
        await app.send("/set temperature 1.5")
        await app.press("escape")
        app.engine.allow_all()
        await app.idle()
    reply = stored("first").branch()[-1]
    assert (reply.content, reply.generation.changes) == (LONG, [])
    assert stored("second").branch()[-1].generation.ending == "cancelled"


async def test_a_queued_message_is_answered_in_its_own_chat():
    async with chat_app("one", "two", parallel=4, gated=True) as app:
        await app.send("first")
        await app.send("and then?")
        await app.type("unsent")
        await app.press("ctrl+n")
        app.engine.allow_all()
        await app.idle()
        assert app.contents == [] and app.draft == ""
    chat = stored("first")
    assert [message.content for message in chat.branch()] == ["first", "one", "and then?", "two"]
    assert stored_draft(chat.id) == "unsent"


async def test_on_an_engine_that_cannot_batch_the_second_chat_waits_and_says_so():
    async with chat_app(LONG, "quick", gated=True) as app:
        await leave_a_running_reply(app)
        await app.send("second")
        await app.see("Waiting for another reply to end")
        app.engine.allow_all()
        await app.idle()
        assert app.contents == ["second", "quick"]
    assert stored("first").branch()[-1].content == LONG


async def test_an_error_waits_in_its_own_chat():
    async with chat_app([LONG, ChatuiError("The GPU fell over.")], parallel=4, gated=True) as app:
        await leave_a_running_reply(app)
        app.engine.allow_all()
        await app.see("1 chat failed")
        assert "fell over" not in app.words
        await go_back(app)
        assert "The GPU fell over." in app.words and app.last.content == LONG


@pytest.mark.parametrize("command", ["/unload", "/model another"])
async def test_a_change_of_model_stops_it_keeps_its_text_and_says_so(command):
    async with chat_app(LONG, parallel=4, gated=True) as app:
        await leave_a_running_reply(app)
        engine = app.engine
        await app.send(command)
        assert "stopped the reply in “first”" in app.words
        engine.allow_all()
        await app.idle()
    reply = stored("first").branch()[-1]
    assert reply.content.startswith("x") and reply.generation.ending == "cancelled"


async def test_deleting_the_chat_stops_its_reply_for_good():
    async with chat_app(LONG, "quick", parallel=4, gated=True) as app:
        await leave_a_running_reply(app)
        await app.press("ctrl+o", "ctrl+d")
        assert "Its running reply stops." in app.words
        await app.press("y")
        await app.press("escape")
        app.engine.allow_all()
        await app.say("second")
        assert "replying" not in app.text
    assert [chat.title for chat in stored_chats()] == ["second"]


async def test_quitting_asks_first_and_keeps_the_text():
    async with chat_app(LONG, parallel=4, gated=True) as app:
        await leave_a_running_reply(app)
        await app.press("ctrl+q")
        assert app.app.is_running and "replying" in app.lines[app.find("again")[1]]
    reply = stored("first").branch()[-1]
    assert reply.content.startswith("x") and reply.generation.ending == "cancelled"


async def test_a_sweep_goes_on_and_is_still_open_on_return():
    async with chat_app("ruby", "jade", parallel=4, gated=True) as app:
        await app.send("/sweep 2: first")
        await app.press("ctrl+n")
        app.engine.allow_all()
        await app.see("The sweep in “first” finished.")
        await go_back(app)
        assert "ruby" in app.text and "jade" in app.text
