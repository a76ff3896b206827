import pytest

from chatui.app.config import Config
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import Sampling
from support.app_driver import chat_app, prompt_of
from support.scripted import logits_for, scripted_model

TOSS = logits_for({"a": 0.1, "b": 0, " ": -0.1})


async def test_a_slider_acts_on_the_next_token_and_leaves_a_mark():
    script = [*[TOSS] * 10, " x ", *[TOSS] * 60]
    async with chat_app(script, gated=True, flags={"temperature": 0.0, "seed": 1}) as app:
        await app.send("go")
        app.engine.allow(10)
        await app.see("a" * 10)
        await app.press("ctrl+s", *["shift+right"] * 4, "escape")
        app.engine.allow_all()
        await app.idle()
        assert "b" in app.last.content
        assert [(change.position, change.values) for change in app.last.generation.changes] == [
            (10, {"temperature": 1.0})
        ]
        assert "aaaaaaaaaa◆ x" in app.text
        assert "◆ temperature 1 from token 11" in app.text


async def test_the_mouse_moves_a_slider_and_opens_a_field():
    async with chat_app(size=(130, 40)) as app:
        await app.click("Temperature", shift=13)
        assert app.session.settings["temperature"] == 0
        x, y = app.find("Top-k")
        await app.pilot.mouse_down(offset=(x + 14, y))
        await app.pilot.hover(offset=(129, y + 3))
        await app.pilot.mouse_up(offset=(129, y + 3))
        assert app.session.settings["top_k"] == 100
        await app.click("Seed")
        await app.send("42")
        assert app.session.settings["seed"] == 42


async def test_a_value_out_of_range_gives_one_message_and_changes_nothing():
    async with chat_app() as app:
        await app.type("draft")
        await app.press("ctrl+s", "down", "7", "enter")
        assert "top_p must be a number from 0 to 1, not 7.0." in app.text
        await app.press("backspace", *"0.25", "enter", "escape")
        assert app.session.settings["top_p"] == 0.25
        assert app.draft == "draft"


async def test_settings_are_remembered_per_model_between_the_flags_and_the_config():
    config = Config({"temperature": 0.3, "top_k": 7, "min_p": 0.2})
    async with chat_app(model="one", config=config) as app:
        await app.send("/set temperature 1.5")
        await app.send("/set top-k 9")
        await app.send("/set system Be brief")
        await app.say("/model two")
        assert (app.session.settings["temperature"], app.session.chat.system) == (0.3, "")
    async with chat_app(model="one", config=config, flags={"top_k": 3}, defaults=Sampling(top_p=0.8)) as app:
        assert app.session.settings.sampling() == Sampling(temperature=1.5, top_k=3, min_p=0.2, top_p=0.8)
        assert app.session.chat.system == "Be brief"
        await app.send("/reset")
        assert app.session.settings.sampling() == Sampling(top_p=0.8)


async def test_a_change_that_needs_a_reload_keeps_the_chat_and_one_that_fails_is_taken_back():
    loads, models = [], []

    def load(name, options, monitor):
        assert all(model.engine.closed for model in models)
        loads.append((options.quant, options.device))
        if options.device == "cuda":
            raise ChatuiError("There is no GPU.")
        models.append(scripted_model("ok", name=name))
        return models[-1]

    async with chat_app(loader=load, size=(130, 40)) as app:
        await app.say("hi")
        await app.click("Quantization")
        await app.click("int4")
        await app.idle()
        await app.press("down", "down", "enter", *"cuda", "enter")
        await app.idle()
        assert loads == [("auto", "auto"), ("int4", "auto"), ("int4", "cuda"), ("int4", "auto")]
        assert "There is no GPU." in app.text
        assert app.contents == ["hi", "ok"]
        assert app.session.store.preferences.settings("scripted") == {"quant": "int4"}


async def test_presets_are_saved_applied_and_deleted():
    async with chat_app() as app:
        await app.send("/system Rhyme")
        await app.send("/set dry-multiplier 0.8")
        await app.send("/presets")
        await app.send("poet")
    async with chat_app(model="other") as app:
        await app.send("/presets poet")
        assert (app.session.chat.system, app.session.settings["dry_multiplier"]) == ("Rhyme", 0.8)
        await app.send("/presets")
        await app.press("ctrl+d", "y")
        assert "No presets yet" in app.text


async def test_the_template_stop_strings_and_raw_completion_switch_in_the_app():
    async with chat_app("one\n\ntwo") as app:
        await app.send("/set stop \\n\\n")
        await app.say("hi")
        assert app.last.content == "one"
        await app.press("f7")
        assert "<|im_start|>user↵" in app.text
        await app.press("escape")
        await app.send("/template llama3")
        await app.press("f7")
        assert "<|start_header_id|>user" in app.text
        await app.press("escape", "ctrl+n")
        await app.send("/raw")
        await app.say("Once upon")
        assert prompt_of(app.engine).startswith("Once uponone")
        await app.send("/template nonsense")
        assert app.session.settings["template"] == "llama3"
        assert app.draft == "/template nonsense"


async def test_the_exact_prompt_tells_control_tokens_from_typed_text():
    async with chat_app() as app:
        await app.type("<s>")
        await app.press("f7")
        bold = {segment.text: segment.style.bold for segment in app.strips[app.find("<s><|im_end|>↵")[1]]}
        assert (bold["<s>"], bold["<|im_end|>"]) == (None, True)


async def test_the_panel_shows_which_candidates_are_kept_as_a_slider_moves():
    async with chat_app([logits_for({"a": 2, "b": 1, "c": 0})], flags={"temperature": 1.0}, size=(80, 40)) as app:
        await app.say("go")
        await app.press("ctrl+s")
        y = app.find("Kept candidates")[1]
        assert [line.split()[-1] for line in app.lines[y + 1 : y + 4]] == ["67%", "24%", "9.0%"]
        await app.press("down", "down", "right", "right")
        assert [line.split()[-1] for line in app.lines[y + 1 : y + 4]] == ["73%", "27%", "cut"]


@pytest.mark.parametrize("flags", [{}, {"idle_minutes": 0.005}])
async def test_an_unloaded_model_comes_back_with_the_next_message(flags):
    models = []

    def load(name, options, monitor):
        models.append(scripted_model("ok", name=name))
        return models[-1]

    async with chat_app(loader=load, flags=flags) as app:
        if not flags:
            await app.send("/unload")
        await app.until(lambda: models[0].engine.closed)
        assert "scripted · unloaded" in app.text
        await app.say("hi")
        assert app.contents == ["hi", "ok"]


async def test_flags_that_name_a_models_parts_stay_with_that_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").touch()
    loads = []

    def load(name, options, monitor):
        loads.append((name, options.code, options.trust_remote_code))
        return scripted_model(name=name)

    async with chat_app(model="mine", loader=load, flags={"code": "net.py:Net", "trust_remote_code": True}) as app:
        await app.say("/model other")
        await app.say("/model mine")
    assert loads == [("mine", "net.py:Net", True), ("other", None, False), ("mine", f"{tmp_path}/net.py:Net", False)]
