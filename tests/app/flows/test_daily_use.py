"""Code blocks, the mouse, the draft, completions, menus and the status line."""

from itertools import pairwise

import pytest
from rich.color import Color as RichColor
from textual.color import Color

from chatui.app.tui.toolkit.markdown.stream import MarkdownRows
from chatui.app.tui.toolkit.themes import DARK, LIGHT, ThemeStyles
from support.app_driver import chat_app, prompt_of, stored_draft

OLD = "def area(width, height):\n    return width + height\n"
NEW = OLD.replace("+", "*")
SWITCHED = (
    "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    "{% if not enable_thinking|default(DEFAULT) or '/no_think' in messages[0].content %}<think></think>{% endif %}"
)


async def drag(app, start, end):
    await app.pilot.mouse_down(offset=start)
    await app.pilot.hover(offset=end)
    await app.pilot.mouse_up(offset=end)
    await app.post()


@pytest.fixture
def copied(monkeypatch):
    texts = []
    monkeypatch.setattr("chatui.app.tui.terminal.clipboard.copy_with_program", lambda text: texts.append(text) or True)
    return texts


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


async def test_a_code_block_is_saved_as_a_new_file(folder):
    async with chat_app(f"```python\n{NEW}```") as app:
        await app.say("write it")
        await app.click("save")
        await app.press("enter")
        assert (folder / "code.py").read_text() == NEW


@pytest.mark.parametrize(("mention", "around"), [("area.py", ""), ("area.py:2-3", "# top\n")])
async def test_a_revision_of_an_attached_file_is_shown_and_applied_only_after_a_yes(mention, around, folder):
    before = (around + OLD + around).replace("\n", "\r\n").encode()
    (file := folder / "area.py").write_bytes(before)
    file.chmod(0o750)
    async with chat_app(f"```python\n{NEW}```", context=2000) as app:
        await app.paste(f"mend @{mention} please")
        await app.say("")
        for answer in ("enter", "n"), ("y",):
            assert file.read_bytes() == before
            await app.say("/save-code")
            await app.press("enter")
            assert "- return width + height + return width * height" in app.words
            await app.press(*answer)
        assert file.read_bytes() == before.replace(b"+", b"*") and file.stat().st_mode & 0o777 == 0o750


async def test_a_file_that_changes_while_the_difference_is_shown_is_left_alone(folder):
    (file := folder / "code.py").write_text(OLD)
    async with chat_app(f"```python\n{NEW}```") as app:
        await app.say("write it")
        await app.say("/save-code")
        await app.press("enter")
        file.write_text("my own work")
        await app.press("y")
        assert file.read_text() == "my own work" and "has changed meanwhile" in app.words


async def test_selecting_with_the_mouse_copies_and_joins_wrapped_code(copied):
    line = "total = " + " + ".join(f"part{number}" for number in range(14))
    async with chat_app(f"猫 sat on the mat.\n\n```\nif x:\n    {line}\nend\n```", context=2000) as app:
        await app.say("go")
        x, y = app.find("sat on")
        await drag(app, (x + 6, y), (x + 1, y))
        assert "↪" in app.text
        await drag(app, (0, app.find("if x:")[1]), (40, app.find(" end")[1]))
        assert copied == ["sat on", f"if x:\n    {line}\nend"] and "Copied the selection" in app.text


async def test_ctrl_u_clears_the_whole_draft_and_undo_brings_it_back():
    async with chat_app() as app:
        await app.press(*"one", "ctrl+j", *"two", "left", "ctrl+u")
        assert app.draft == ""
        await app.press("ctrl+underscore")
        assert app.draft == "one\ntwo"


async def test_a_large_paste_is_folded_and_is_saved_and_sent_whole():
    text = "\n".join(f"line {number}" for number in range(40))
    async with chat_app("ok", context=2000) as app:
        await app.type("See ")
        await app.paste(text)
        assert "See ⟦paste 1: 40 lines⟧" in app.text and "line 39" not in app.text
        await app.until(lambda: stored_draft() == f"See {text}")
        await app.press("left", "left", "!")
        assert app.draft == f"See {text}!"
        await app.press("backspace", "backspace")
        assert app.draft == "See "
        await app.paste(text)
        await app.paste(text)
        assert "line 39" in app.text and app.draft == f"See {text}"
        await app.press("ctrl+u", "ctrl+k")
        assert not app.session.notes
        await app.paste(text)
        await app.say("")
        assert app.contents[0] == text and text in prompt_of(app.engine)


async def test_model_and_set_complete_but_enter_takes_what_was_typed():
    async with chat_app(model="org/small-GGUF") as app:
        await app.press(*"/set rep", "tab")
        assert app.draft == "/set repetition_penalty "
        await app.press("ctrl+u", *"/set quant i", "down", "enter")
        await app.idle()
        assert app.session.settings["quant"] == "int4"
        await app.press(*"/model small-gg", "tab")
        assert app.draft == "/model org/small-GGUF"
        await app.press("ctrl+u")
        await app.say("/model org/small")
        assert app.session.slot.name == "org/small"


async def test_commands_of_other_tools(folder):
    async with chat_app("Hi.") as app:
        await app.say("hello")
        await app.say("/set parameter temperature 0.25")
        await app.say("/save Greetings")
        assert (app.session.settings["temperature"], app.session.chat.title) == (0.25, "Greetings")
        await app.say("/save notes.md")
        await app.press("enter")
        assert "Hi." in (folder / "notes.md").read_text()
        app.app.exit = lambda: setattr(app, "has_quit", True)
        await app.say("/bye")
        del app.app.exit
        assert app.has_quit


async def test_a_reload_waits_for_the_reply_and_the_next_message_waits_for_the_reload():
    async with chat_app("A whole reply.", gated=True) as app:
        first = app.engine
        await app.send("one")
        await app.step_until(lambda: app.last.content.startswith("A wh"))
        await app.send("/set threads 1")
        await app.send("two")
        assert app.engine is first and "reloads when the reply ends" in app.text
        first.allow_all()
        await app.until(lambda: app.session.slot.model and app.engine is not first)
        app.engine.allow_all()
        await app.idle()
        assert app.contents == ["one", "A whole reply.", "two", "A whole reply."] and "two" not in prompt_of(first)


@pytest.mark.parametrize("width", [80, 140])
async def test_the_panel_shows_the_main_settings_at_once_at_any_height(width):
    async with chat_app() as app:
        await app.press("ctrl+s")
        for height in range(24, 51):
            await app.resize(width, height)
            for label in ("Temperature", "Top-p", "Top-k", "Repetition", "bf16", "System"):
                assert label in app.text, height


@pytest.mark.parametrize("default", [True, False])
async def test_the_status_line_says_whether_the_model_will_think(default):
    words = {True: "· thinks", False: "· no thinking"}
    async with chat_app(template=SWITCHED.replace("DEFAULT", str(default))) as app:
        assert words[default] in app.lines[-2]
        await app.say("/think")
        assert words[not default] in app.lines[-2]
        await app.say("/set thinking on")
        await app.say("/system /no_think")
        assert words[False] in app.lines[-2]


async def test_the_status_line_has_only_its_own_model_s_speed():
    async with chat_app("Hello there.") as app:
        await app.say("hi")
        assert "tok/s" in app.lines[-2] and "think" not in app.lines[-2]
        await app.say("/model other")
        assert "tok/s" not in app.lines[-2]


async def test_old_errors_clear_and_the_palette_offers_what_applies():
    def offered():
        return {choice.value for choice in app.app.screen.list.choices}

    async with chat_app("```\ncode\n```") as app:
        for clearing in ([*"/raw", "enter"], ["escape"]):
            await app.say("/set temperature hot")
            assert "✗" in app.text
            await app.press("ctrl+u", *clearing)
            assert "✗" not in app.text
        await app.press("ctrl+p")
        assert not offered() & {"retry", "export", "copy-code", "allow", "compare", "answer", "undo", "summarize"}
        await app.press("escape")
        await app.say("hi")
        await app.press("ctrl+p")
        assert offered() >= {"retry", "export", "copy-code", "summarize"} and not offered() & {"compare", "continue"}


async def test_a_long_chat_has_a_scroll_bar_that_follows_and_drags():
    def thumb():
        return [y for y, line in enumerate(app.lines) if line.endswith("▐")]

    async with chat_app("short", "\n\n".join(f"Part {number}" for number in range(60)), context=4000) as app:
        await app.say("one")
        assert thumb() == []
        await app.say("two")
        at_the_end = thumb()
        await app.press("pageup", "pageup")
        assert 1 < len(thumb()) == len(at_the_end) and thumb()[0] < at_the_end[0]
        await drag(app, (79, thumb()[0]), (79, 1))
        assert thumb()[0] == 1 and "❯ one" in app.text


async def test_code_and_tables_use_a_wide_screen_and_prose_does_not():
    code, cells = "x = " + "1 + " * 35 + "1", [f"{letter * 25}" for letter in "abcde"]
    table = f"|{'|'.join('ABCDE')}|\n{'|-' * 5}|\n|{'|'.join(cells)}|"
    async with chat_app(f"{'word ' * 40}\n\n```\n{code}\n```\n\n{table}", size=(200, 50), context=4000) as app:
        await app.say("go")
        assert code in app.text and "  ".join(cells) in app.text and "word " * 21 not in app.text


def test_a_table_that_is_too_wide_becomes_records():
    names, values = [f"Column {letter}" for letter in "ABCDEF"], [f"a longer value {number}" for number in range(6)]
    rows = MarkdownRows(60).update(f"|{'|'.join(names)}|\n{'|-' * 6}|\n|{'|'.join(values)}|")
    shown = ["".join(span.text for span in row).rstrip() for row in rows[1:]]
    assert shown == [f"{name}  {value}" for name, value in zip(names, values, strict=True)]


@pytest.mark.parametrize("theme", [DARK, LIGHT], ids=lambda theme: theme.name)
def test_the_tints_rank_by_lightness_alone_and_stay_readable(theme):
    def luminance(colour: RichColor):
        channels = [((part / 255 + 0.055) / 1.055) ** 2.4 for part in colour.triplet]
        return 0.2126 * channels[0] + 0.7152 * channels[1] + 0.0722 * channels[2] + 0.05

    styles = ThemeStyles(theme, Color.parse(theme.background))
    tints = [styles[name] for name in ("", "heat1", "heat2", "heat3", "heat4")]
    direction = 1 if theme.dark else -1
    for lower, higher in pairwise(tints):
        assert (luminance(higher.bgcolor) / luminance(lower.bgcolor)) ** direction > 1.2
        ratio = luminance(higher.color) / luminance(higher.bgcolor)
        assert max(ratio, 1 / ratio) > 4


@pytest.mark.parametrize("before", ["One lo", "One long, ", "One long, **", "<think>Let m"])
async def test_the_mark_stands_at_the_same_token_in_the_log_and_the_inspector(before):
    def around_the_mark():
        line = next(line for line in app.lines if "◆" in line and "from token" not in line)
        left, right = ("".join(filter(str.isalpha, side)) for side in line.split("◆"))
        return left[-3:], right[:1]

    script = ("<think>Let me see</think>" if "<" in before else "") + "One long, **bold** reply."
    async with chat_app(script, gated=True) as app:
        await app.send("hi")
        await app.step_until(lambda: app.session.reply and len(app.session.reply.tokens) >= len(before))
        await app.send("/set temperature 0.1")
        app.engine.allow_all()
        await app.idle()
        await app.press("tab", "space")
        in_the_log = around_the_mark()
        await app.press("t")
        assert around_the_mark() == in_the_log
