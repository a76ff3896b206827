"""What the user wrote is what the model gets, no text acts on the terminal, and no input ends the app."""

import json
import os
import random
import subprocess
import sys

import pytest
from textual import events
from textual.content import Content
from textual.widgets import Static

from chatui.app.benchmark.terminal import CHATUI
from chatui.app.store import Store
from chatui.app.store.records import ChatMessage, Generation, SettingChange
from chatui.app.tui.terminal.input import InputReader
from support.app_driver import chat_app, prompt_of, saved_chat, stored_chats, stored_draft
from support.processes import scripted_app, wait_until

ODD = "a\x0cb\u2028c\x1b[31md\x85e\u202ef␌g\x0b\x1c\x7f\0\th"
TITLE = "\x1b]0;owned\x07"


def is_harmless(text):
    return text.replace("\n", "").isprintable()


async def test_pasted_text_is_saved_and_sent_as_it_is():
    async with chat_app("ok") as app:
        await app.paste(ODD)
        assert "a␌b␦c␛[31md" in app.text
        await app.press("ctrl+n")
        assert (app.draft, stored_draft()) == (ODD, ODD)
        await app.say("")
        assert ODD in prompt_of(app.engine)
        assert "a␌b\\u2028c␛[31md\\x85e" in app.text
        await app.press("up")
        assert app.draft == ODD
        await app.press("down", *"/edit", "enter", "!", "enter")
        await app.idle()
        await app.press(*"/system", "enter")
        await app.paste(ODD)
        await app.press("enter")
        assert is_harmless(app.text)
    (chat,) = stored_chats()
    assert (chat.system, [message.content for message in chat.children(None)]) == (ODD, [ODD, ODD + "!"])


@pytest.mark.parametrize("command", ["/import", "/template", "/export"])
async def test_a_nul_in_a_path_gets_an_ordinary_message(command):
    async with chat_app("ok", size=(200, 24)) as app:
        await app.say("hi")
        await app.paste(f"{command} /dev/null/a\0.md")
        await app.press("enter", "enter")
        assert "a␀.md" in app.words
        assert "Unexpected" not in app.words


async def test_codes_in_the_keys_of_imported_settings_do_not_reach_the_terminal():
    chat = saved_chat("hi")
    for number in range(2):
        made = Generation(model=TITLE, settings={TITLE: number}, changes=[SettingChange(0, 0, {TITLE: TITLE})])
        chat.add(ChatMessage(parent=chat.branch()[0].id, role="assistant", content="a reply", generation=made))
    with Store.open() as store:
        store.save(chat)
    async with chat_app(size=(120, 30)) as app:
        for keys in (["ctrl+o", "enter"], ["tab", "s"]):
            await app.press(*keys)
            assert "␛]0;owned␇" in app.text
            assert is_harmless(app.text)


async def test_a_widget_that_takes_no_care_is_harmless_too():
    async with chat_app() as app:
        await app.screen.mount(Static(Content(f"{TITLE}\x9b2J and the rest")))
        await app.press("ctrl+o")
        await app.paste(TITLE + "   ")
        await app.see("␛]0;owned")
        assert is_harmless(app.text)
        await app.press("escape")
        assert "␛]0;owned" in app.text
        assert is_harmless(app.text)


@pytest.mark.parametrize(
    "arguments", [["run", "m", "hi", TITLE], ["run", f"--{TITLE}"], ["cache", TITLE], ["export", TITLE]]
)
def test_codes_in_a_wrong_argument_do_not_reach_the_terminal(arguments):
    done = subprocess.run([*CHATUI, *arguments], input="", capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert "owned" in done.stderr
    assert is_harmless(done.stderr)


@pytest.mark.parametrize(("opener", "label"), [("ctrl+o", "esc close"), ("f1", "esc close"), ("ctrl+p", "new chat")])
async def test_the_second_half_of_a_double_click_does_not_act_on_the_screen_beneath(opener, label):
    async with chat_app() as app:
        await app.press(opener)
        x, y = app.find(label)
        half = [events.MouseDown, events.MouseUp]
        await app.post(*(kind(None, x, y, 0, 0, 1, False, False, False, x, y) for kind in half * 2))
        await app.until(lambda: app.app.screen is app.screen)
        await app.post()
        assert (app.session.notes, app.app.failure) == ([], None)


@pytest.mark.parametrize("piece", [1, 5, 1000])
def test_a_paste_arrives_whole_with_the_escape_sequences_in_it(piece):
    pasted = "é\x1b[31mred\x1b[0m \x1b[A\x1b\x1b]0;t\x07\x1b[200~"
    data, reader = f"{pasted}\x1b[201~y".encode(), InputReader()
    messages = list(reader.feed(b"x\x1b[200~"))
    messages += [one for start in range(0, len(data), piece) for one in reader.feed(data[start : start + piece])]
    assert [one.text if isinstance(one, events.Paste) else one.key for one in messages] == ["x", pasted, "y"]


def test_no_bytes_make_the_reader_fail():
    chance, reader = random.Random(1), InputReader()
    parts = [b"\x1b[", b"\x1b[<", b"99999999", b"0", b";", b":", b"u", b"M", b"t", b"48", b"~", b"\xe9", b"\xff"]
    for _ in range(3000):
        list(reader.feed(b"".join(chance.choices(parts, k=6)) + chance.randbytes(1)))
    assert [one.key for one in reader.feed(b"\x1b[A\x1b[B")][-1] == "down"


def test_a_latin_1_terminal_is_pointed_out_and_the_app_goes_on():
    with scripted_app("talker") as terminal:
        terminal.expect("is ready")
        os.write(terminal._master, b"caf\xe9 \x1b[99999999u\x1b[200~\x1b[1mx\x0c\x1b[201~")
        terminal.expect("not UTF-8")
        terminal.send("\r")
        wait_until(terminal, stored_chats)
    assert stored_chats()[0].branch()[0].content == "caf\ufffd \x1b[1mx\x0c"


@pytest.mark.parametrize("errors", [subprocess.PIPE, subprocess.STDOUT])
@pytest.mark.parametrize("ending", ["a closed pipe", "SIGTERM"])
def test_a_run_that_is_cut_off_is_saved_as_stopped(ending, errors):
    code = (
        "from chatui.app.cli import main; from chatui.engines import loader; from support.scripted import *\n"
        "loader.load = lambda *_: scripted_model('line\\n' * 10**6, context=10**7); main()"
    )
    command = [sys.executable, "-P", "-c", code, "run", "m", "-p", "hi", "--save"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, env=environment
    ) as run:
        assert run.stdout.readline() == b"line\n"
        if ending == "SIGTERM":
            run.terminate()
            run.stdout.read()
        run.stdout.close()
        assert run.stderr is None or b"Saved as chat" in run.stderr.read()
        assert run.wait() == (143 if ending == "SIGTERM" else 1)
    reply = stored_chats()[0].branch()[1]
    assert (reply.content[:5], reply.generation.ending) == ("line\n", "cancelled")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[\n"\\ud83d\\ude42 \\\\ud83d",\n"cut \\ud83d"]', r"\ud83d in line 3 is a lone surrogate"),
        ('[{"role": "user",\n"content": "hi"]', "in line 2, column 16"),
    ],
)
def test_an_import_names_the_real_cause(tmp_path, text, cause):
    (tmp_path / "chat.json").write_text(text)
    done = subprocess.run([*CHATUI, "import", tmp_path / "chat.json"], capture_output=True, text=True, check=False)
    assert (done.returncode, cause in done.stderr) == (1, True)


def test_an_import_with_an_absurd_count_is_refused(tmp_path):
    export = json.loads(subprocess.check_output([*CHATUI, "export", saved_chat("hi", "ho").id, "--format", "json"]))
    export["tree"][1]["generation"] = {"model": "m", "changes": [{"position": 0, "offset": 10**19, "values": {}}]}
    (tmp_path / "chat.json").write_text(json.dumps(export))
    done = subprocess.run([*CHATUI, "import", tmp_path / "chat.json"], capture_output=True, text=True, check=False)
    assert "far too large" in done.stderr
