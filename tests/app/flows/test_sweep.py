"""Several replies to one message at once."""

import pytest

from chatui.engines.core.errors import ChatuiError
from support.app_driver import chat_app, stored_chats
from support.scripted import logits_for

WIDE = (160, 40)
EITHER = logits_for({"a": 0, "b": -0.01})


def replies_of(chat):
    return [message for message in chat.messages.values() if message.role == "assistant"]


def settings_of(app, key):
    return [message.generation.settings[key] for message in app.session.sweep.messages]


async def test_seeds_stream_side_by_side_in_shared_steps_and_one_key_keeps_a_reply():
    async with chat_app("ruby" * 5, "jade" * 5, "opal" * 5, parallel=4, gated=True, size=WIDE) as app:
        await app.send("/sweep 3: Name a gem.")
        app.engine.allow_all()
        await app.idle()
        assert len({app.find(word)[1] for word in ("ruby", "jade", "opal")}) == 1
        assert len(set(settings_of(app, "seed"))) == 3
        assert max(map(len, app.engine.steps)) == 3
        await app.press("tab", "enter")
        assert app.contents == ["Name a gem.", "jade" * 5]
        assert "‹ 2/3 ›" in app.text and "ruby" not in app.text
        assert app.session.settings["seed"] is None
    (chat,) = stored_chats()
    assert [reply.content for reply in replies_of(chat)] == ["ruby" * 5, "jade" * 5, "opal" * 5]
    assert chat.branch()[-1].content == "jade" * 5


@pytest.mark.parametrize(("size", "rows", "columns"), [((60, 24), 4, 1), ((110, 30), 2, 2), ((200, 50), 1, 4)])
async def test_the_layout_follows_the_width(size, rows, columns):
    words = ("ruby", "jade", "opal", "onyx")
    async with chat_app(*words, parallel=4, size=size) as app:
        await app.say("/sweep 4: go")
        xs, ys = zip(*map(app.find, words), strict=True)
        assert (len(set(ys)), len(set(xs))) == (rows, columns)


@pytest.mark.parametrize("size", [(20, 6), (40, 10), (80, 8)])
async def test_a_tiny_terminal_still_keeps_a_reply(size):
    async with chat_app("word " * 80, parallel=4) as app:
        await app.say("/sweep 4: go")
        await app.resize(*size)
        await app.press("tab", "pageup", "enter")
        assert app.session.sweep is None and app.last is replies_of(app.session.chat)[1]


async def test_values_of_a_setting_share_a_seed_and_can_be_kept_with_the_reply():
    async with chat_app("first", "other", parallel=4, size=WIDE) as app:
        await app.say("go")
        await app.say("/sweep temperature 0.2, 0.9, 1.2")
        assert settings_of(app, "temperature") == [0.2, 0.9, 1.2]
        assert len(set(settings_of(app, "seed"))) == 1
        await app.click("temperature 1.2")
        await app.press("ctrl+k")
        assert "Kept reply 3 and its settings: temperature 1.2." in app.words and "4/4" in app.text
        await app.say("more")
        assert app.last.generation.settings["temperature"] == 1.2
        assert app.session.settings["seed"] is None


async def test_keeping_a_reply_alone_leaves_the_settings():
    async with chat_app("text", parallel=4) as app:
        await app.say("/sweep temperature 0.2 1.2: go")
        await app.send("/keep 2")
        assert app.last.generation.settings["temperature"] == 1.2
        assert app.session.settings["temperature"] == 0.7


async def test_presets_bring_their_own_system_prompts():
    async with chat_app("text", parallel=4, size=WIDE) as app:
        app.session.store.preferences.save_preset("pirate", {"system": "Say arr.", "temperature": 1.1})
        app.session.store.preferences.save_preset("my clerk", {"system": "Be dry.", "temperature": 0.1})
        await app.say('/sweep presets pirate "my clerk": go')
        prompts = [bytes(token for token in one.ids if token < 256) for one in app.engine.sequences]
        assert sorted((b"Say arr." in text, b"Be dry." in text) for text in prompts) == [(False, True), (True, False)]
        assert "1 pirate" in app.text and "2 my clerk" in app.text
        await app.press("tab", "ctrl+k")
        assert (app.session.chat.system, app.session.settings["temperature"]) == ("Be dry.", 0.1)


async def test_a_slider_acts_on_the_reply_in_focus_alone():
    flags = {"temperature": 0.0, "seed": 1}
    async with chat_app([EITHER] * 60, parallel=4, gated=True, size=WIDE, flags=flags) as app:
        await app.send("/sweep top_k 2 3: go")
        first, second = app.session.sweep.messages
        await app.step_until(lambda: len(second.content) >= 5)
        await app.press("tab", "ctrl+s", "shift+right", "shift+right")
        assert "Sampling of reply 2" in app.text
        app.engine.allow_all()
        await app.idle()
        assert first.content == "a" * 60 and not first.generation.changes
        assert second.content.startswith("aaaaa") and "b" in second.content
        assert second.generation.changes[-1].values == {"temperature": 0.5}
        assert app.session.settings["temperature"] == 0


async def test_keeping_a_running_reply_lets_it_finish_and_stops_the_others_with_their_text():
    async with chat_app("x" * 200, "y" * 200, parallel=4, gated=True) as app:
        await app.send("/sweep 2: go")
        await app.step_until(lambda: "yyy" in app.last.content + app.session.sweep.messages[1].content)
        await app.press("enter")
        app.engine.allow_all()
        await app.idle()
    kept, other = replies_of(stored_chats()[0])
    assert (kept.content, kept.generation.ending) == ("x" * 200, "stop")
    assert 3 <= len(other.content) < 200 and other.generation.ending == "cancelled"


async def test_escape_stops_all_and_the_sweep_stays_to_choose_from():
    async with chat_app("x" * 200, parallel=4, gated=True) as app:
        await app.send("/sweep 3: go")
        await app.step_until(lambda: all(message.content for message in app.session.sweep.messages))
        await app.press("escape")
        assert [message.generation.ending for message in app.session.sweep.messages] == ["cancelled"] * 3
        assert all(reply.content for reply in replies_of(stored_chats()[0]))


async def test_retry_replaces_only_the_reply_in_focus_and_sending_goes_on_from_it():
    async with chat_app("ruby", "jade", "opal", "next", parallel=4) as app:
        await app.say("/sweep 2: go")
        await app.press("tab", "ctrl+r")
        await app.idle()
        assert [message.content for message in app.session.sweep.messages] == ["ruby", "opal"]
        await app.say("why?")
        assert app.contents == ["go", "opal", "why?", "next"]
    assert "jade" in [reply.content for reply in replies_of(stored_chats()[0])]


async def test_a_reply_can_be_read_whole_and_inspected():
    long = "\n\n".join(f"line{number}" for number in range(40))
    async with chat_app("short", long, parallel=4) as app:
        await app.say("/sweep 2: go")
        await app.press("tab")
        assert "line39" in app.text and "line0" not in app.text
        await app.press(*["pageup"] * 12)
        assert "line0" in app.text
        await app.press("f3")
        assert "short" not in app.text and "2/2" in app.text
        await app.press("escape", "shift+tab", "ctrl+t")
        assert "Token 1 of 5" in app.text
        await app.press("escape")
        assert "short" in app.text and "line0" in app.text


async def test_an_engine_that_cannot_batch_takes_turns_and_says_so():
    async with chat_app("ruby", "jade", gated=True, size=WIDE) as app:
        await app.send("/sweep 2: go")
        await app.see("this model runs one at a time")
        assert "waits its turn" in app.text
        app.engine.allow_all()
        await app.idle()
        assert [message.content for message in app.session.sweep.messages] == ["ruby", "jade"]


async def test_a_message_that_is_too_long_goes_back_to_the_draft_with_one_error():
    async with chat_app("text", parallel=4, context=64) as app:
        await app.paste("/sweep 3: " + "long " * 40)
        await app.press("enter")
        await app.idle()
        assert app.session.sweep is None and not app.session.chat.messages
        assert app.draft == ("long " * 40).strip()
        assert len(app.session.notes) == 1


async def test_a_failed_step_keeps_the_text_of_every_reply():
    async with chat_app(["abcdef", ChatuiError("The GPU fell over.")], "uvwxyz" * 9, parallel=4, gated=True) as app:
        await app.send("/sweep 2: go")
        app.engine.allow_all()
        await app.idle()
        assert app.words.count("The GPU fell over.") == 1
    first, second = replies_of(stored_chats()[0])
    assert first.content == "abcdef" and second.content.startswith("uvw")
    assert first.generation.ending == second.generation.ending == "error"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/sweep", "There is no message to answer yet"),
        ("/sweep 5: go", "2 to 4 replies"),
        ("/sweep temperature 0.5: go", "2 to 4 values of temperature, not 1"),
        ("/sweep temperature 0.5 0.5: go", "are the same"),
        ("/sweep temperature 0.5 hot: go", "temperature must be"),
        ("/sweep temprature 0.5 1: go", "Did you mean temperature?"),
        ("/sweep quant int4 int8: go", "share one loaded model"),
        ("/sweep presets: go", "needs at least 2"),
        ("/sweep thinking: go", "no switch for thinking"),
        ('/sweep system "Be brief: go', "quote is not closed"),
        ("/sweep Name a gem", "A new message goes after a colon"),
    ],
)
async def test_a_wrong_sweep_says_why_and_keeps_what_was_typed(line, message):
    async with chat_app("text", parallel=4) as app:
        await app.paste(line)
        await app.press("enter")
        assert message in app.words
        assert app.draft == line and not app.session.chat.messages


async def test_seeds_are_refused_where_they_cannot_differ():
    async with chat_app("text", parallel=4, flags={"temperature": 0.0}) as app:
        await app.send("/sweep 3: go")
        assert "every seed gives the same reply" in app.words


async def test_the_arguments_complete():
    async with chat_app("text", parallel=4) as app:
        await app.say("go")
        await app.type("/sweep te")
        await app.press("tab")
        assert app.draft == "/sweep temperature 0.2 0.7 1.2"
        await app.press("enter")
        await app.idle()
        assert settings_of(app, "temperature") == [0.2, 0.7, 1.2]
