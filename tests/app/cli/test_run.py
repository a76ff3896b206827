import io
import json
import os
import signal
import sys

import pytest

from chatui.app.cli import main
from chatui.app.logs import log_path
from chatui.app.store import Store
from chatui.engines import loader
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Progress
from support.app_driver import stored_chats
from support.scripted import logits_for, scripted_model

ESCAPES = "a\x1b[2J\x1b]0;title\x07\x9b2Jb"


@pytest.fixture
def chatui(monkeypatch, capfd):
    """Calls the command on a scripted model, and returns (exit status, stdout, stderr)."""

    def call(*arguments, script="Hello", piped=b"", **details):
        def load(name, options, monitor):
            call.loaded = (name, options)
            monitor.report(Progress("Loading"))
            os.write(2, b"noise from a library\n")
            if isinstance(script, BaseException):
                raise script
            return scripted_model(script, name=name, **details)

        monkeypatch.setattr(loader, "load", load)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        with pytest.raises(SystemExit) as exited:
            main(arguments)
        return exited.value.code, *capfd.readouterr()

    return call


def test_the_reply_goes_to_stdout_and_the_rest_to_stderr(chatui):
    status, out, err = chatui("run", "m", "-p", "hi", script="<think>hm</think>Hello")
    assert (status, out) == (0, "Hello\n")
    assert err.startswith("hm\n\n22 tokens")
    assert "noise" not in err
    assert "noise" in log_path().read_text()
    assert log_path().stat().st_mode & 0o777 == 0o600


def test_json_has_the_promised_fields(chatui):
    script = ["<think>a</think>", logits_for({"b": 0, "c": 0})]
    _, out, _ = chatui("run", "m", "-p", "hi", "--json", "--raw", "--top-logprobs", "2", "--seed", "3", script=script)
    result = json.loads(out)
    assert set(result.pop("timings")) == {"load_s", "prefill_s", "decode_s"}
    top = result.pop("top_logprobs")
    assert (len(top), top[-1]) == (17, [[98, pytest.approx(-0.693147)], [99, pytest.approx(-0.693147)]])
    assert bytes(result.pop("token_ids")).decode() == result.pop("text")
    assert result == {
        "tool_calls": [],
        "reasoning": "",
        "finish_reason": "stop",
        "seed": 3,
        "prompt_token_ids": list(b"hi"),
        "cached_tokens": 0,
        "engine": "scripted",
        "device": "cpu",
        "kernels": "none",
        "quant": "none",
        "weight_bytes": 1_000_000,
    }


@pytest.mark.parametrize("piped", ["é\nb\n".encode(), "é\r\nb\r\n".encode("utf-16")])
def test_piped_input_follows_the_prompt(chatui, piped):
    _, out, _ = chatui("run", "m", "-p", "Fix:", "--system", "S", "--raw", "--json", piped=piped)
    assert bytes(json.loads(out)["prompt_token_ids"]).decode() == "S\n\nFix:\n\né\nb"


@pytest.mark.parametrize(("piped", "cause"), [(b"\x7fELF\x02\0\0", "binary"), (b"x" * 16_000_001, "16 MB")], ids=len)
def test_unreasonable_piped_input_is_refused(chatui, piped, cause):
    status, _, err = chatui("run", "m", piped=piped)
    assert status == 1
    assert cause in err


def test_flags_beat_the_config_file_only_when_given(chatui, chatui_home):
    chatui_home.mkdir()
    (chatui_home / "config.toml").write_text('model = "m"\nmax_tokens = 2\nbf16 = true\ntrust_remote_code = true')
    assert chatui("run", "-p", "hi")[1] == "He\n"
    assert chatui.loaded == ("m", LoadOptions(bf16=True, trust_remote_code=True))
    assert chatui("run", "-p", "hi", "--max-tokens", "9", "--stop", "x", "--stop", "lo", "--no-bf16")[1] == "Hel\n"
    assert chatui.loaded[1].bf16 is False


def test_the_last_model_is_the_default_and_save_keeps_a_chat(chatui):
    assert chatui("run", "-p", "hi")[0] == 2
    chatui("run", "first", "-p", "not kept")
    chatui("run", "-p", "kept", "--save", "--max-tokens", "5", script="猫🙂")
    assert chatui.loaded[0] == "first"
    (saved,) = json.loads(chatui("chats", "--json")[1])
    messages = json.loads(chatui("export", saved["id"], "--format", "json")[1])["messages"]
    assert [message["content"] for message in messages] == ["kept", "猫\ufffd"]


def test_a_chat_that_cannot_be_kept_is_not_called_saved(chatui, chatui_home, tmp_path):
    chatui_home.mkdir()
    (chatui_home / "data").write_text("a file is in the way")
    (tmp_path / "chat.json").write_text('[{"role": "user", "content": "hi"}]')
    assert chatui("run", "m", "-p", "hi")[:2] == (0, "Hello\n")
    status, out, err = chatui("run", "m", "-p", "hi", "--save")
    assert (status, out) == (1, "Hello\n") and "The chat is not saved" in err and "Saved as" not in err
    status, out, err = chatui("import", str(tmp_path / "chat.json"))
    assert (status, out) == (1, "") and "Cannot use" in err


def test_files_get_the_reply_as_it_is_and_nothing_of_ours(chatui):
    _, out, err = chatui("run", "m", "-p", "hi", script=ESCAPES)
    assert out == ESCAPES + "\n"
    assert err.removesuffix("\n").isprintable()


def test_a_terminal_never_gets_control_codes(chatui, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    _, out, err = chatui("run", "m", "-p", "hi", script=f"<think>{ESCAPES}</think>{ESCAPES}")
    assert "␛[2J" in out
    assert (out + err).replace("\n", "").isprintable()


def test_a_full_context_is_pointed_out(chatui):
    status, _, err = chatui("run", "m", "-p", "hi", script="x" * 99, context=32)
    assert status == 0
    assert "--context" in err


@pytest.mark.parametrize(
    "arguments",
    [
        ["--temperature", "nan"],
        ["--top-p", "2"],
        ["--stop", ""],
        ["--quant", "int3"],
        ["--nonsense"],
        ["-p", ""],
        ["-p", "\udcff"],
    ],
)
def test_a_wrong_call_exits_with_2(chatui, arguments):
    status, out, err = chatui("run", "m", "-p", "hi", *arguments)
    assert (status, out) == (2, "")
    assert arguments[0] in err


def test_a_fault_is_one_plain_line(chatui):
    assert chatui("run", "m", "-p", "hi", script=ChatuiError("No \x1b luck.")) == (1, "", "chatui: No ␛ luck.\n")


def test_a_traceback_goes_to_the_log(chatui):
    status, out, err = chatui("run", "m", "-p", "hi", script=["so far", KeyError("odd")])
    assert (status, out, err.count("\n")) == (1, "so far\n", 1)
    assert str(log_path()) in err
    assert "Traceback" in log_path().read_text()


def test_ctrl_c_keeps_the_text_and_exits_with_130(chatui):
    def script():
        yield "so far"
        signal.raise_signal(signal.SIGINT)
        yield "never"

    status, out, _ = chatui("run", "m", "-p", "hi", "--json", script=script())
    assert (status, json.loads(out)["text"], json.loads(out)["finish_reason"]) == (130, "so far", "cancelled")
    assert chatui("run", "m", "-p", "hi", script=KeyboardInterrupt())[0] == 130


def test_the_app_gets_only_the_flags_that_were_given(monkeypatch):
    from chatui.app.tui import launch

    calls = []
    monkeypatch.setattr(launch, "launch", lambda model, flags, _config: calls.append((model, flags)))
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    for arguments in ([], ["m", "--temperature", "0"], ["--no-bf16", "m"]):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
    assert calls == [(None, {}), ("m", {"temperature": 0}), ("m", {"bf16": False})]


def test_the_app_without_a_terminal_points_to_run(chatui):
    status, _, err = chatui("m")
    assert status == 2
    assert "chatui run" in err


def test_an_escape_in_a_stop_string_gets_a_hint_and_stays_as_it_is(chatui):
    _, out, err = chatui("run", "m", "-p", "hi", "--stop", r"\n", script="a\nb\\nc")
    assert (out, r"--stop $'\n'" in err) == ("a\nb\n", True)


def texts_of(chatui, chat_id):
    return [one["content"] for one in json.loads(chatui("export", chat_id, "--format", "json")[1])["messages"]]


def test_the_prompt_may_be_an_argument(chatui):
    chatui("run", "m", "one word", "--save")
    chatui("run", "no model is named", "--save", script="Yes")
    assert chatui.loaded[0] == "m" and texts_of(chatui, "last") == ["no model is named", "Yes"]
    assert chatui("run", "m", "one", "-p", "two")[0] == 2


def test_continue_and_chat_go_on_with_a_chat_its_model_and_its_system_prompt(chatui):
    assert "no saved chats" in chatui("run", "m", "hi", "--continue")[2]
    first = chatui("run", "own", "one", "--save", "--system", "Be brief")[2].split()[-1].rstrip(".")
    chatui("run", "other", "elsewhere", "--save")
    status, out, _ = chatui("run", "--chat", first, "-p", "two", "--json", script="Again")
    assert (status, chatui.loaded[0]) == (0, "own")
    prompt = bytes(token for token in json.loads(out)["prompt_token_ids"] if token < 256).decode()
    assert prompt.split() == ["system", "Be", "brief", "user", "one", "assistant", "Hello", "user", "two", "assistant"]
    chatui("run", "--continue", "and three", script="Done")
    assert texts_of(chatui, first) == ["Be brief", "one", "Hello", "two", "Again", "and three", "Done"]
    assert len(json.loads(chatui("chats", "--json")[1])) == 2


def test_a_preset_gives_way_to_flags(chatui):
    with Store.open() as store:
        store.preferences.save_preset("terse", {"system": "Be terse", "temperature": 0.1, "top_k": 3})
    chatui("run", "m", "hi", "--preset", "terse", "--top-k", "5", "--save")
    (chat,) = stored_chats()
    used = chat.branch()[-1].generation.settings
    assert (chat.system, used["temperature"], used["top_k"]) == ("Be terse", 0.1, 5)
    assert "There are: terse" in chatui("run", "m", "hi", "--preset", "tense")[2]


def test_a_run_leaves_the_app_s_model_alone(chatui):
    with Store.open() as store:
        store.preferences.last_model = "the app's"
        chatui("run", "-p", "hi")
        assert chatui.loaded[0] == "the app's"
        chatui("run", "a script's", "-p", "hi")
        assert store.preferences.last_model == "the app's"


@pytest.mark.parametrize(
    ("typed", "meant"), [("chast", "chats"), ("rnu", "run"), ("list", "models"), ("sevre", "serve")]
)
def test_a_mistyped_command_gets_a_suggestion(typed, meant, chatui):
    status, _, err = chatui(typed)
    assert status == 2 and f"Did you mean `chatui {meant}`?" in err


@pytest.mark.parametrize("model", ["gpt2", "qwen", "mistral", "llama", "smollm", "gemma", "phi"])
def test_a_model_is_not_taken_for_a_slip(model, chatui):
    assert "needs a terminal" in chatui(model)[2]


def test_rename_delete_and_export_all(chatui, tmp_path):
    for prompt in ("one", "two", "three"):
        chatui("run", "m", prompt, "--save")
    assert chatui("rename", "last", "A", "new", "title")[0] == 0
    before = [(chat.id, chat.title, len(chat.messages)) for chat in stored_chats()]
    assert before[0][1] == "A new title"
    assert chatui("export", "--all", "-o", str(tmp_path / "all.zip"))[0] == 0
    assert "exists already" in chatui("export", "--all", "-o", str(tmp_path / "all.zip"))[2]
    chatui("export", "--all", "-o", str(tmp_path / "pages"), "--format", "md")
    assert len(list((tmp_path / "pages").glob("*.md"))) == 3
    assert chatui("delete", "last")[0] == 2 and chatui("delete", "last", "unknown", "--yes")[0] == 1
    assert len(stored_chats()) == 3
    chatui("delete", *(chat[0] for chat in before), "--yes")
    assert stored_chats() == []
    assert "Imported 3 chats" in chatui("import", str(tmp_path / "all.zip"))[2]
    assert [(chat.id, chat.title, len(chat.messages)) for chat in stored_chats()] == before


def test_native_windows_gets_one_line_that_points_to_wsl(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"^[^\n]*WSL[^\n]*$"):
        patch.setattr(sys, "platform", "win32")
        main([])
