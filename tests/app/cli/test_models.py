"""`chatui models` and `chatui pull`, and the ways of naming a model to `chatui run`."""

import io
import json
import sys
from pathlib import Path

import pytest

from chatui.app import transfer
from chatui.app.cli import main
from chatui.app.logs import log_path
from chatui.engines.backends.remote.endpoints import add_endpoint
from chatui.engines.core.progress import Progress
from support.app_driver import stored_chats
from support.mock_hub import serving_hub
from support.mock_server import MockServer, delta
from support.model_files import LLAMA_8B, described, gguf_start, model_files, put_in_hub_cache, write_files


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.repos["org/tiny"] = model_files()
        yield hub


@pytest.fixture
def chatui(monkeypatch, capfd):
    def call(*arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
        with pytest.raises(SystemExit) as exited:
            main(arguments)
        return exited.value.code, *capfd.readouterr()

    return call


def test_a_pulled_model_is_listed_with_its_facts_and_no_network(chatui, hub, tmp_path):
    assert "No models yet" in chatui("models")[2]
    status, path, _ = chatui("pull", "https://huggingface.co/org/tiny")
    put_in_hub_cache(tmp_path / "hub", "org/half", described(LLAMA_8B))
    put_in_hub_cache(tmp_path / "hub", "org/broken", {"config.json": b"{"})
    hub.requests.clear()
    assert [line.split() for line in chatui("models")[1].splitlines()[1:]] == [
        ["org/broken", *"-----", "unreadable"],
        ["org/half", "-", "-", "safetensors", "-", "-", "incomplete"],
        ["org/tiny", "464", "kB", "115k", "safetensors", "512", "yes", "native"],
    ]
    (record,) = json.loads(chatui("models", "tny", "--json")[1])
    assert (status, record["name"], record["path"], record["chat_template"]) == (0, "org/tiny", path.strip(), True)
    assert chatui("pull", "org/tiny")[:2] == (0, path)
    assert hub.requests == []


def test_pull_adds_the_mmproj_file_to_an_earlier_download(chatui, hub):
    hub.repos["org/m"] = {name: gguf_start() + name.encode() for name in ("m-Q8_0.gguf", "mmproj-F16.gguf")}
    projector = Path(chatui("pull", "org/m", "--ignore-memory")[1].strip()).with_name("mmproj-F16.gguf")
    projector.unlink()
    assert chatui("pull", "org/m")[0] == 0 and projector.exists()


def test_pull_stops_what_cannot_fit_unless_told_to_go_on(chatui, hub):
    arguments = "pull", "org/tiny", "--context", "10000000", "--device", "cpu"
    hub.repos["org/tiny"] |= described(LLAMA_8B | {"num_hidden_layers": 500})
    status, _, message = chatui(*arguments)
    assert (status, "Nothing was downloaded" in message, hub.downloads) == (1, True, [])
    assert chatui(*arguments, "--ignore-memory")[0] == 0


def test_a_refused_token_is_neither_printed_nor_logged(chatui, hub, monkeypatch):
    hub.gated.add("org/tiny")
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    status, out, err = chatui("pull", "org/tiny")
    assert (status, out, err.count("\n"), "Accept its terms" in err) == (1, "", 1, True)
    assert "hf_dummy" not in err + log_path().read_text()


def test_a_path_with_a_tilde_works_as_an_argument_and_in_the_config_file(chatui, hub, tmp_path, chatui_home):
    folder = write_files(tmp_path / "My Models" / "tiny é", model_files())
    write_files(chatui_home, {"config.toml": 'model = "~/My Models/tiny é"\nmax_tokens = 2'.encode()})
    for model in ([], ["~/My Models/tiny é"]):
        assert chatui("run", *model, "-p", "hi", "--save")[0] == 0
    assert [chat.branch()[-1].generation.model for chat in stored_chats()] == [str(folder)] * 2
    (tmp_path / "my chats").mkdir()
    assert chatui("export", stored_chats()[0].id, "-o", "~/my chats/a.md")[0] == 0
    assert "hi" in (tmp_path / "my chats/a.md").read_text()
    assert "no file or folder at ./missing" in chatui("run", "./missing", "-p", "hi")[2]
    assert (hub.requests, list(tmp_path.rglob("~"))) == ([], [])


def test_a_server_s_models_are_listed_from_its_last_answer(chatui):
    with MockServer() as server:
        add_endpoint(server.url)
        assert ("--refresh" in chatui("models")[2], server.keys) == (True, [])
        listed = chatui("models", "--refresh", "--json")[1]
    (record,) = json.loads(listed)
    assert (record["name"], record["engine"], record["context"]) == (f"{server.url}#org/big", "remote", 4096)
    assert chatui("models", "--json")[1:] == (listed, "")
    _, out, err = chatui("models", "--refresh", "--json")
    assert (out, "Cannot reach" in err) == (listed, True)


def test_run_prints_and_saves_what_came_before_a_stream_dropped(chatui):
    with MockServer([delta("Once upon")]) as server:
        status, out, err = chatui("run", server.url, "-p", "hi", "--json", "--save")
    assert (status, json.loads(out)["text"], "dropped" in err) == (1, "Once upon", True)
    assert stored_chats()[0].branch()[-1].content == "Once upon"


def test_a_download_s_speed_and_time_left_follow_the_last_seconds(monkeypatch):
    class Clock:
        now = 0.0
        monotonic = staticmethod(lambda: Clock.now)

    monkeypatch.setattr(transfer, "time", Clock)
    meter, shown = transfer.Transfer(), []
    for Clock.now in range(22):
        shown.append(meter.figures(Progress("Downloading", int(min(Clock.now, 10) * 1e7), 10**9, "bytes")))
    assert shown[10] == "100 MB of 1.0 GB · 10 MB/s · 1 min 30 s left"
    assert shown[-1] == "100 MB of 1.0 GB · stalled"
