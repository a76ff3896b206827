import pytest

from chatui.app.transcripts.files import transcript
from chatui.app.tui.chatlog import message as message_module
from chatui.app.tui.toolkit.markdown import code, stream
from chatui.engines.core.errors import ChatuiError
from support.app_driver import chat_app, saved_chat
from support.scripted import scripted_model

BRACKETS = "[/data/x] [bold a[0] [/]"
TAGGED = "<waves> use List<int>\n\n<div>hello</div>\n\n```cpp\nvector<int> v;\n```\nthe end &amp; more"
LONG = "\n\n".join(f"line {number}" for number in range(60))


async def test_case_16_brackets_show_as_written_everywhere():
    def load(name, options, monitor):
        if name == "bad":
            raise ChatuiError(f"error {BRACKETS}")
        return scripted_model(f"<think>why {BRACKETS}</think>reply {BRACKETS}", name=name)

    async with chat_app(loader=load, model="[bold a[0] [i]m", size=(100, 30)) as app:
        await app.say(f"say {BRACKETS}")
        await app.send("/fold")
        await app.say("/model bad")
        for start in ("› say", "❯ say", "why", "reply", "error"):
            assert f"{start} {BRACKETS}" in app.text
        assert app.text.count("[bold a[0] [i]m") == 2
        assert not any(segment.style.bold for segment in app.strips[app.find("reply [")[1]])
        await app.press("ctrl+o")
        assert f"❯ say {BRACKETS}" in app.lines[app.find("just now")[1]]
        await app.press("ctrl+d")
        assert f"“say {BRACKETS}”" in app.text


async def test_case_17_tags_and_fences_stay_visible_and_copy_as_written():
    def all_there(app):
        pieces = ("<waves> use List<int>", "<div>hello</div>", "vector<int> v;", "the end &amp; more")
        return all(piece in app.text for piece in pieces)

    async with chat_app(TAGGED, gated=True) as app:
        await app.send("go")
        app.engine.allow(TAGGED.index(" v;") + 3)
        await app.see("vector<int> v;")
        assert "<div>hello</div>" in app.text
        app.engine.allow_all()
        await app.idle()
        assert all_there(app)
        await app.click("hello")
        await app.resize(60, 30)
        assert all_there(app)
        await app.press("c")
        assert app.app.clipboard == TAGGED
        assert TAGGED in transcript(app.session.store, app.session.chat, "md")
    async with chat_app() as app:
        await app.press("ctrl+o", "enter")
        assert all_there(app)


async def test_case_18_control_codes_never_reach_the_terminal():
    async with chat_app("a\x1b[2Jb\x1b]0;title\x07c\x9b31m\n```\x1b[1m\n\x1b[5m\n```") as app:
        await app.paste("mine\x1b[2J")
        await app.say("")
        assert "a␛[2Jb␛]0;title␇c" in app.text
        for keys in (
            (),
            ("ctrl+t", "right"),
            ("escape", "ctrl+s"),
            ("escape", "ctrl+o", "t", "i"),
            ("escape", "ctrl+p"),
        ):
            await app.press(*keys)
            assert app.text.replace("\n", "").isprintable()
        await app.press("escape")
        await app.say("again")
        await app.press("f7")
        assert "␛]0;title" in app.text


async def test_case_21_the_view_stays_put_when_scrolled_up_and_follows_again_at_the_bottom():
    async with chat_app(LONG, gated=True) as app:
        await app.send("go")
        app.engine.allow(LONG.index("line 31"))
        await app.see("line 30")
        await app.press("pageup")
        held = [line[:-1] for line in app.lines[1:17]]
        app.engine.allow(len(LONG) - LONG.index("line 31") + 1)
        await app.idle()
        assert [line[:-1] for line in app.lines[1:17]] == held

        await app.send("more")
        app.engine.allow(LONG.index("line 31"))
        await app.see("line 30")
        await app.press("pageup")
        assert "line 30" not in app.text
        await app.press("pagedown", "pagedown")
        app.engine.allow_all()
        await app.idle()
        assert "line 59" in app.text


async def test_in_a_narrow_terminal_the_panel_goes_under_the_chat():
    async with chat_app("a reply that needs the whole line", size=(44, 30)) as app:
        await app.say("go")
        await app.press("ctrl+s")
        assert app.find("a reply that needs the whole line")[1] < app.find("Temperature")[1]


async def test_a_resize_during_a_reply_loses_no_word():
    words = " ".join(f"w{number}" for number in range(80))
    async with chat_app(words, gated=True, size=(140, 30)) as app:
        await app.send("go")
        app.engine.allow(150)
        await app.see("w35")
        await app.press("ctrl+s", "ctrl+s")
        await app.resize(50, 24)
        app.engine.allow_all()
        await app.idle()
        assert words in app.words


@pytest.mark.parametrize("size", [(20, 8), (40, 12), (5, 3)])
async def test_a_tiny_terminal_breaks_nothing(size):
    async with chat_app("| a | b |\n|-|-|\n| 1 | 2 |\n\n- > - x\n```py\nx\n```", size=size) as app:
        await app.say("猫猫猫")
        await app.say("/retry")
        for key in ("ctrl+t", "ctrl+s", "ctrl+o", "ctrl+p", "f1", "f7", "ctrl+l"):
            await app.press(key)
            assert all(strip.cell_length == size[0] for strip in app.strips)
            await app.press("escape")
        await app.send("/compare")


async def test_case_22_the_work_of_drawing_depends_on_neither_the_chat_nor_the_reply_so_far(monkeypatch):
    saved_chat(*(f"message {number}\n```python\nx = {number}\n```" for number in range(1000)))
    laid_out, read = [], []
    lay_out, highlight, parse = message_module.MessageRows.__init__, code.highlight, stream.parse_units
    monkeypatch.setattr(message_module.MessageRows, "__init__", lambda *a: laid_out.append(a[1]) or lay_out(*a))
    monkeypatch.setattr(code, "highlight", lambda text, kind: read.append(len(text)) or highlight(text, kind))
    monkeypatch.setattr(stream, "parse_units", lambda text: read.append(len(text)) or parse(text))
    reply = "```python\n" + "".join(f"v = {number:03}\n" for number in range(300))
    async with chat_app(reply, gated=True, context=60_000, chunk_tokens=60_000) as app:
        await app.press("ctrl+o", "enter")
        assert "x = 999" in app.text
        await app.send("go on")
        app.engine.allow(1)
        await app.until(lambda: app.last.content)
        for number in range(10, 300, 20):
            app.engine.allow(reply.index(f"{number:03}") + 4 - len(app.last.content))
            await app.see(f"v = {number:03}")
        await app.type("typed")
        assert "typed" in app.text
        assert len(laid_out) < 12
        assert max(read) < 250 < len(app.last.content) / 9


async def test_case_3_reasoning_is_folded_and_one_key_ends_it():
    async with chat_app("<think>add them" + "." * 50, gated=True) as app:
        await app.send("2+2")
        app.engine.allow(15)
        await app.see("Thinking · 15 tokens")
        assert "│ add them" in app.text
        await app.press("f8")
        app.engine.allow_all()
        await app.idle()
        assert app.last.reasoning.strip() == "add them"
        assert app.last.content.startswith("...")
        assert "▸ Thought" in app.text
        assert "add them" not in app.text
        assert "think>" not in app.text
        await app.click("Thought")
        assert "│ add them" in app.text


async def test_case_3_a_block_that_the_limit_cuts_stays_reasoning():
    template = (
        "{% for m in messages %}{{ m.content }}{% endfor %}{% if enable_thinking is not false %}<think>{% endif %}"
    )
    async with chat_app("add them</think>4", "add them</think>4", "plain", template=template) as app:
        await app.say("a")
        assert (app.last.reasoning, app.last.content) == ("add them", "4")
        await app.send("/set max-tokens 5")
        await app.say("b")
        assert (app.last.reasoning, app.last.content) == ("add t", "")
        assert "cut short by the token limit" in app.text
        await app.send("/think")
        await app.say("c")
        assert (app.last.reasoning, app.last.content) == ("", "plain")


async def test_the_prompt_opens_at_its_end_scrolls_and_shows_brackets_as_written():
    async with chat_app() as app:
        await app.paste("\n".join(f"line {number} {BRACKETS}" for number in range(100)))
        await app.press("f7")
        assert f"line 99 {BRACKETS}" in app.text
        await app.press("home")
        assert f"line 0 {BRACKETS}" in app.text
        before = app.find("line 5 ")[1]
        await app.press("down", "down", "up")
        assert app.find("line 5 ")[1] == before - 1
        await app.press("pagedown")
        assert "line 5 " not in app.text
        await app.press("end")
        assert "assistant↵" in app.text


async def test_a_short_prompt_starts_at_the_top_of_its_dialog():
    async with chat_app() as app:
        await app.press(*"hi", "f7")
        assert app.find("user↵")[1] == app.find("The exact prompt")[1] + 1
