import sys

import pytest

from chatui.app.config import Config
from chatui.app.session import attachments
from chatui.engines.core.errors import ChatuiError
from support.app_driver import chat_app, prompt_of, saved_chat, stored_chats, stored_draft


async def test_case_19_a_paste_is_one_draft_and_one_message():
    lines = ["/new" if number in (0, 150) else "" if number % 7 == 0 else f"\tline {number}" for number in range(300)]
    async with chat_app("ok", context=8192) as app:
        await app.paste("\r\n".join(lines) + "\r\n")
        assert app.draft == "\n".join(lines) + "\n"
        assert app.contents == []
        await app.say("")
        assert app.contents == ["\n".join(lines) + "\n", "ok"]
        assert "288 more lines" in app.text


async def test_a_long_text_leaves_the_composer_at_the_bottom_and_a_dialog_on_the_screen():
    text = "\n".join(f"line {number}" for number in range(60))
    async with chat_app("an answer") as app:
        await app.say("hello")
        await app.paste(text)
        await app.paste(text)  # The second unfolds it.
        await app.see("line 59")
        assert "line 59" in app.lines[-4] and "line 51" in app.lines[-12]
        assert "an answer" in app.text
        await app.resize(80, 40)
        await app.until(lambda: "line 44" in app.lines[-19])
        await app.resize(80, 24)
        await app.say("")
        await app.press("tab", "up", "e")
        await app.see("esc")
        await app.until(lambda: "line 59" in app.text)
        assert [line for line in app.lines if "enter" in line and "esc" in line and "│" in line]


async def test_new_lines_and_keys_that_arrive_in_one_burst():
    async with chat_app("ok") as app:
        await app.press(*"abx", "backspace", "c", "ctrl+j", "d", "\\", "enter", "f", "left", "e", "enter")
        await app.idle()
        assert app.contents[0] == "abc\nd\nef"


async def test_the_up_arrow_recalls_prompts_and_gives_the_draft_back():
    saved_chat("from another day", "reply")
    async with chat_app("ok") as app:
        await app.say("today")
        await app.type("draft")
        await app.press("up")
        assert app.draft == "today"
        await app.press("up", "up")
        assert app.draft == "from another day"
        await app.press("down", "down")
        assert app.draft == "draft"


async def test_drafts_belong_to_their_chats_and_survive_a_restart():
    async with chat_app("ok") as app:
        await app.say("first")
        await app.type("for the first")
        await app.press("ctrl+n")
        assert app.draft == ""
        await app.type("for a new one")
        await app.until(lambda: stored_draft() == "for a new one")
    async with chat_app() as app:
        assert app.draft == "for a new one"
        await app.press("ctrl+o", "enter")
        assert app.draft == "for the first"


async def test_slash_commands_complete_and_a_wrong_one_keeps_the_draft():
    async with chat_app("ok") as app:
        await app.say("/usr/bin is a folder")
        await app.type("/ren")
        assert "Rename this chat" in app.text
        await app.press("tab")
        await app.send("A title")
        assert stored_chats()[0].title == "A title"
        await app.send("/renmae x")
        assert "Did you mean /rename?" in app.words
        assert app.draft == "/renmae x"
        assert len(app.contents) == 2


async def test_a_file_is_completed_priced_and_attached(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my notes").mkdir()
    (tmp_path / "my notes" / "é.txt").write_bytes("plum\r\npear".encode("utf-16"))
    async with chat_app("ok") as app:
        await app.type("@decorator in @my")
        await app.press("tab", "enter")
        assert app.draft == '@decorator in @"my notes/é.txt" '
        await app.see("+ é.txt: 9 tokens")
        await app.say("")
        assert "my notes/é.txt:\n```\nplum\npear\n```" in prompt_of(app.engine)
        assert "+ my notes/é.txt  2 lines" in app.text


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"\x89PNG\r\n\x1a\n\0\0", "binary"), (b"x" * 2_000_001, "too large"), (b"caf\xe9 noir", "not UTF-8")],
    ids=["binary", "oversized", "latin-1"],
)
async def test_a_file_that_cannot_be_attached_is_refused_with_the_reason(tmp_path, monkeypatch, data, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_bytes(data)
    async with chat_app("ok") as app:
        await app.type("read @file ")
        await app.see(reason)
        await app.press("enter")
        assert reason in app.session.notes[0].text
        assert (app.draft, app.contents) == ("read @file ", [])


async def test_an_oversized_paste_is_refused():
    async with chat_app() as app:
        await app.type("kept")
        await app.paste("x" * attachments.MESSAGE_LIMIT)
        assert "1,000,000 characters" in app.words
        assert app.draft == "kept"


async def test_writing_in_an_editor(tmp_path, monkeypatch):
    script = tmp_path / "editor.py"
    script.write_text("import sys\nopen(sys.argv[1], 'a').write(' and more\\n')")
    monkeypatch.delenv("VISUAL", raising=False)
    monkeypatch.setenv("EDITOR", f"'{sys.executable}' '{script}'")
    async with chat_app() as app:
        await app.type("start")
        await app.press("ctrl+g")
        await app.until(lambda: app.draft == "start and more")
        monkeypatch.setenv("EDITOR", str(tmp_path / "no-editor"))
        await app.press("f4")
        await app.see("cannot be started")
        assert app.draft == "start and more"


async def test_keys_can_be_rebound():
    config = Config(tables={"keys": {"new": "ctrl+s, f12", "send": "ctrl+j", "new_line": "enter"}})
    async with chat_app("ok", config=config) as app:
        await app.press("a", "enter", "b", "ctrl+j")
        await app.idle()
        assert app.contents == ["a\nb", "ok"]
        assert "f2 settings" in app.lines[-1]
        await app.press("ctrl+n")
        assert app.contents
        await app.press("ctrl+s")
        assert not app.contents


@pytest.mark.parametrize(("keys", "message"), [({"nwe": "f3"}, "'new'"), ({"new": "control-n"}, "unknown key")])
async def test_a_wrong_binding_is_named(keys, message):
    with pytest.raises(ChatuiError, match=message):
        async with chat_app(config=Config(tables={"keys": keys})):
            pass


async def test_every_listed_command_is_in_the_palette_and_the_help_and_runs(other_model):
    async with chat_app("```\ncode\n```", size=(110, 120)) as app:
        commands = [command for command in app.app.keymap.commands.values() if command.title]
        await app.press("f1")
        assert [command.name for command in commands if command.title not in app.text] == []
        await app.press("escape")
        for command in commands:
            if command.listed and command.name not in ("quit", "suspend", "editor", "palette"):
                if not app.contents:
                    await app.say("hi")
                if command.scope == "sweep" and not app.session.sweep:
                    await app.say("/sweep 2")
                await app.press("ctrl+p")
                await app.paste(command.title)
                if command.name in app.screen._idle_commands():
                    assert command.name not in [choice.value for choice in app.app.screen.list.choices]
                    await app.press("escape")
                    await app.paste(f"/{command.name} ")
                else:
                    assert app.app.screen.list.current.value == command.name
                await app.press("enter")
                await app.idle()
                assert app.session.notes == [], command.name
                await app.press("escape", "escape", "ctrl+u")
