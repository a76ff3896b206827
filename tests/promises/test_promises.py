"""A program that was written against a release keeps working.

Each `*-v1.txt` file lists what the first release offered. Never edit one: a later release adds its own beside it.
"""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import chatui.engines
from chatui.app.benchmark.terminal import CHATUI
from chatui.app.config import read_config
from chatui.engines import ChatuiError, Control, LoadOptions, Message, Reply, Request, Sampling, Text, load
from support import interface
from support.model_files import gguf_start, model_files, put_in_hub_cache, put_in_ollama, write_files
from support.tiny_models import save_tiny_model

HERE = Path(__file__).parent


def promised(kind):
    lines = [line for path in HERE.glob(f"{kind}-v*.txt") for line in path.read_text(encoding="utf-8").splitlines()]
    assert lines
    return lines


def broken(kind, offered):
    return sorted(set(promised(kind)) - set(offered))


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("HF_HOME", "HF_HUB_CACHE", "OLLAMA_MODELS", "LLAMA_CACHE", "LMSTUDIO_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def model_folder(tmp_path, chatui_home):
    folder = tmp_path / "models" / "tiny"
    save_tiny_model(folder, max_position_embeddings=1024)
    settings = f'device = "cpu"\n[models]\nfolders = [{json.dumps(str(folder.parent))}]\n'
    write_files(chatui_home, {"config.toml": settings.encode()})
    return folder


def test_commands_and_flags():
    assert broken("command-line", interface.command_line()) == []


def test_app_commands_and_their_keys():
    assert broken("app-commands", interface.app_commands()) == []


def test_json_fields(model_folder):
    assert broken("json-fields", interface.json_fields(model_folder)) == []


def test_python_names(model_folder):
    with load(str(model_folder), LoadOptions(device="cpu")) as model:
        assert broken("python-names", interface.python_names(model)) == []


@pytest.mark.parametrize("line", promised("config-values"))
def test_config_keys_and_their_values(chatui_home, line):
    write_files(chatui_home, {"config.toml": line.encode()})
    config = read_config()
    assert {**config.values, **config.tables} == tomllib.loads(line)


def test_the_python_api_as_its_manual_uses_it(model_folder):
    with load(str(model_folder), LoadOptions(quant="int8", device="cpu")) as model:
        request = Request(messages=(Message("user", "Name three rivers."),), ignore_eos=True)
        events = list(model.generate(request, Control(Sampling(temperature=0.7, seed=1, max_tokens=6))))
        reply = events[-1]
        assert isinstance(model, chatui.engines.Model)
        assert isinstance(reply, Reply)
        assert "".join(event.text for event in events if isinstance(event, Text)) == reply.text
        prompt = model.prompt(request)
        assert (prompt.ids, prompt.left_out) == (reply.prompt_token_ids, 0)
        assert "Name three rivers." in prompt.text
        more = Request(messages=request.messages, ignore_eos=True, resume_ids=reply.token_ids)
        *_, longer = model.generate(more, Control(Sampling(seed=1, max_tokens=2)))
        assert (longer.token_ids[:6], len(longer.token_ids)) == (reply.token_ids, 8)
    with pytest.raises(ChatuiError):
        Sampling(temperature=-1)


@pytest.mark.parametrize(
    ("variable", "source"),
    [
        ("HF_HOME", "Hugging Face"),
        ("HF_HUB_CACHE", "Hugging Face"),
        ("OLLAMA_MODELS", "Ollama"),
        ("LLAMA_CACHE", "llama.cpp"),
    ],
)
def test_variables_that_name_a_folder_of_models(tmp_path, monkeypatch, variable, source):
    folder = tmp_path / "elsewhere"
    if variable == "OLLAMA_MODELS":
        put_in_ollama(folder, "registry.ollama.ai/library/mine/latest", gguf_start())
    elif variable == "LLAMA_CACHE":
        write_files(folder, {"mine.gguf": gguf_start()})
    else:
        put_in_hub_cache(folder / "hub" if variable == "HF_HOME" else folder, "org/mine", model_files())
    monkeypatch.setenv(variable, str(folder))
    assert [model["source"] for model in json.loads(interface.chatui_output("models", "mine", "--json"))] == [source]


def test_variables_of_chatui_itself(model_folder, chatui_home, monkeypatch):
    monkeypatch.setenv("CHATUI_KERNELS", "torch")
    result = json.loads(interface.chatui_output("run", model_folder, "-p", "hi", "--max-tokens", 1, "--json", "--save"))
    assert result["kernels"] == "torch"
    assert (chatui_home / "data" / "chats.db").is_file()
    monkeypatch.setenv("_CHATUI_COMPLETE", "bash_source")
    assert "complete " in interface.chatui_output()


@pytest.mark.parametrize(("arguments", "status"), [(["export", "none"], 1), (["run", "--top-p", "7"], 2)])
def test_exit_statuses(arguments, status):
    assert subprocess.run([*CHATUI, *arguments], capture_output=True, check=False).returncode == status


def test_the_module_that_the_manual_says_to_run():
    command = [sys.executable, "-P", "-m", "chatui.engines.bench.matvec", "not-a-size"]
    assert "Give the matrix's size" in subprocess.run(command, capture_output=True, text=True, check=False).stderr
