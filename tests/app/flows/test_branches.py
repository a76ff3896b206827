import numpy as np

from support.app_driver import chat_app, prompt_of, stored_chats
from support.scripted import logits_for


async def test_editing_makes_a_branch_that_the_arrows_step_through():
    async with chat_app("one", "two", "three") as app:
        await app.say("plum")
        await app.say("later")
        await app.press("tab", "home", "e", "ctrl+u", *"pear", "enter")
        await app.idle()
        assert app.contents == ["pear", "three"]
        assert "‹ 2/2 ›" in app.text
        await app.press("tab", "up", "left")
        assert app.contents == ["plum", "one", "later", "two"]
        assert [message.content for message in stored_chats()[0].branch()] == app.contents
        await app.click("‹ 1/2 ›", shift=6)
        assert app.contents == ["pear", "three"]


async def test_an_edited_reply_can_be_continued():
    async with chat_app("No.", " here it is") as app:
        await app.say("go")
        await app.press("tab", "e", "ctrl+u", *"Sure,", "enter")
        assert "edited" in app.text
        await app.say("/continue")
        assert app.contents == ["go", "Sure, here it is"]
        assert "3/3" in app.text


async def test_a_stopped_reply_is_continued_with_its_spaces():
    async with chat_app("red green", " blue\n    indented", gated=True) as app:
        await app.send("go")
        app.engine.allow(3)
        await app.see("red")
        await app.press("escape")
        app.engine.allow_all()
        await app.click("continue")
        await app.idle()
        assert app.last.content == "red blue\n    indented"
        assert "".join(token.text for token in app.session.chat.tokens[app.last.id]) == app.last.content


async def test_another_try_with_another_model_and_the_two_side_by_side(other_model):
    async with chat_app("an answer", flags={"seed": 1}) as app:
        await app.say("go")
        app.session.store.preferences.save_settings(other_model, {"temperature": 1.25})
        await app.press("tab", "m")
        await app.pick(other_model)
        await app.send("/compare")
        names = app.lines[app.find("2/2  second")[1]]
        assert "1/2  scripted" in names
        assert "temperature 1.25" in app.lines[app.find("temperature 0.7")[1]]
        assert app.lines[app.find("an answer")[1]].count("an answer") == 2
        assert app.lines[app.find("9 tokens")[1]].count("tok/s") == 2
        await app.press("2")
        assert app.last.generation.model == "scripted"


async def test_deleting_a_turn_and_undoing_it():
    async with chat_app("1", "2", "3") as app:
        for text in "abc":
            await app.say(text)
        await app.press("tab", "home", "down", "down", "d")
        assert app.contents == ["a", "1", "c", "3"]
        await app.press("end", "t")
        assert "Token 1 of 1" in app.text
        await app.press("escape", "tab", "u")
        assert app.contents == ["a", "1", "b", "2", "c", "3"]
        await app.press("end", "d")
    async with chat_app() as app:
        await app.press("ctrl+o", "enter")
        assert app.contents[-1] == "c"
        await app.click("undo")
        assert app.contents[-1] == "3"


async def test_the_inspector_tints_tokens_and_goes_on_from_an_alternative():
    unsure = logits_for({"x": 0, "y": -0.2, "z": -0.4})
    async with chat_app(["ab", unsure, "cd"], "!", flags={"temperature": 0.0}) as app:
        await app.say("go")
        await app.press("ctrl+t")
        tints = {segment.text: segment.style.bgcolor for segment in app.strips[app.find("abxcd")[1]]}
        assert tints["b"] == tints["c"] != tints["x"]
        await app.press("n")
        assert "Token 3 of 5" in app.text
        assert [app.lines[app.find(share)[1]].replace("❯", "").split()[1] for share in ("40% ▇", "33%", "27%")] == [
            *"xyz"
        ]
        await app.press("down", "enter")
        await app.idle()
        assert app.last.content == "aby!"
        assert prompt_of(app.engine).endswith("aby!")
        assert "2/2" in app.text
    async with chat_app("?") as app:
        await app.press("ctrl+o", "enter", "ctrl+t")
        await app.click("aby!", shift=2)
        await app.click("27%")
        await app.click("27%")
        await app.idle()
        assert app.last.content == "abz?"


async def test_switching_branches_feeds_only_what_differs():
    async with chat_app("ok") as app:
        await app.say("a long first message " * 10)
        await app.say("plum")
        fed = len(app.engine.feeds)
        await app.send("/edit")
        await app.press("ctrl+u", *"pear", "enter")
        await app.idle()
        assert len(app.engine.feeds[fed]) < 20


async def test_case_9_nothing_removed_has_any_effect_on_a_real_model(smollm_folder):
    from chatui.app.session.running_reply import present_values, request_for
    from chatui.engines.core.events import Token
    from chatui.engines.core.messages import Control
    from chatui.engines.core.options import LoadOptions
    from chatui.engines.loader import load
    from chatui.engines.worker import load_model

    fresh = load(str(smollm_folder), LoadOptions(context=512))

    def check(app):
        chat, settings = app.session.chat, app.session.settings
        fresh.prefix_cache.clear()
        events = fresh.generate(
            request_for(chat.branch()[:-1], settings, present_values(chat, settings)), Control(settings.sampling())
        )
        expected = [event.top_logprobs for event in events if isinstance(event, Token)]
        seen = [[(one.id, one.logprob) for one in token.candidates] for token in chat.tokens[app.last.id]]
        assert seen
        np.testing.assert_allclose(seen, expected, atol=1e-4)

    flags = {"temperature": 0.0, "max_tokens": 6, "context": 512}
    with fresh:
        async with chat_app(model=str(smollm_folder), loader=load_model, flags=flags) as app:
            await app.say("My code word is plum")
            await app.say("Nice weather")
            await app.press("tab", "home", "e", "ctrl+w", *"pear", "enter")
            await app.idle()
            await app.say("Nice weather")
            await app.say("What is my code word?")
            check(app)
            await app.press("tab", "up", "up", "up", "d", "end", "r")
            await app.idle()
            assert "Nice weather" not in app.contents
            check(app)
            await app.send("/system Be brief")
            await app.say("/retry")
            check(app)
            await app.press("ctrl+n")
            await app.say("What is my code word?")
            check(app)
