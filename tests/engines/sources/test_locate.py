import json
import time

import pytest

from chatui.engines.errors import Cancelled, ChatuiError
from chatui.engines.monitor import Monitor
from chatui.engines.sources.download import needed_files
from chatui.engines.sources.local import models_on_disk
from chatui.engines.sources.locate import locate
from support.mock_hub import MockHub

SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
NEEDED = {
    "config.json": b'{"architectures": ["LlamaForCausalLM"]}',
    "tokenizer.json": b"{}",
    "model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode(),
    **dict.fromkeys(SHARDS, bytes(3_000_000)),
}
UNNEEDED = ("pytorch_model.bin", "onnx/model.safetensors", "consolidated.safetensors", "vocab.json", "model.py")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    hub = MockHub()
    hub.repos["org/tiny"] = NEEDED | dict.fromkeys(UNNEEDED, b"x")
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # The client waits between its retries.
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    yield hub
    hub.stop()


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_a_download_fetches_only_what_is_needed_and_reports_bytes(hub, lists_sizes):
    hub.lists_sizes = lists_sizes
    events = []
    source = locate("org/tiny", Monitor(events.append))
    assert {path.name: path.read_bytes() for path in source.path.iterdir()} == NEEDED
    done = [event.done for event in events if event.unit == "bytes"]
    assert done == sorted(done)
    assert len(set(done)) > len(NEEDED) + 1
    assert done[-1] == events[-1].total == sum(map(len, NEEDED.values()))


def test_a_model_on_disk_is_listed_and_needs_no_network(hub):
    source = locate("org/tiny")
    hub.requests.clear()
    assert locate(" org/tiny ") == locate("https://huggingface.co/org/tiny") == source
    (model,) = models_on_disk()
    assert (model.name, model.path, model.size, model.complete) == ("org/tiny", source.path, 9_000_000, True)
    assert hub.requests == []


def test_without_the_hub_a_new_model_gets_an_offline_message(hub):
    hub.stop()
    with pytest.raises(ChatuiError, match="Check the network"):
        locate("org/tiny")


def test_a_broken_download_is_incomplete_and_a_retry_fetches_the_rest(hub):
    hub.cut.add(SHARDS[1])
    with pytest.raises(ChatuiError, match="finished files are kept"):
        locate("org/tiny")
    assert [model.complete for model in models_on_disk()] == [False]
    hub.cut.clear()
    hub.downloads.clear()
    locate("org/tiny")
    assert hub.downloads == SHARDS[1:]


def test_a_download_is_cancelled_inside_a_file(hub):
    monitor = Monitor(lambda event: event.done > 4_000_000 and monitor.cancel())
    with pytest.raises(Cancelled):
        locate("org/tiny", monitor)
    assert [(model.size, model.complete) for model in models_on_disk()] == [(3_000_000, False)]


def test_gated_and_unknown_models_get_their_own_messages(hub, monkeypatch):
    hub.gated.add("org/tiny")
    with pytest.raises(ChatuiError, match="hf auth login"):
        locate("org/tiny")
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    with pytest.raises(ChatuiError, match="Accept its terms") as raised:
        locate("org/tiny")
    assert "hf_dummy" not in str(raised.value)
    with pytest.raises(ChatuiError, match=r"no model named org/tinny.*Check the name"):
        locate("org/tinny")


def test_a_repository_without_usable_weights_is_not_downloaded(hub):
    hub.repos["org/other"] = {"config.json": b"{}", "model.onnx": b"x"}
    with pytest.raises(ChatuiError, match="safetensors"):
        locate("org/other")
    assert hub.downloads == []


def test_older_formats_and_code_are_fetched_only_when_needed():
    names = ["config.json", "vocab.json", "model.py", "pytorch_model.bin"]
    assert needed_files(names) == ["config.json", "vocab.json", "pytorch_model.bin"]
    assert "model.py" in needed_files(names, with_code=True)


def test_unreadable_and_embedding_models_do_not_hide_the_others(hub):
    for name, config in (("org/broken", b"\0"), ("org/embedding", b'{"architectures": ["BertModel"]}')):
        hub.repos[name] = {"config.json": config, "tokenizer.json": b"{}", "model.safetensors": b"x"}
    for name in hub.repos:
        locate(name)
    assert [model.name for model in models_on_disk()] == ["org/tiny"]


def test_a_path_may_hold_a_tilde_spaces_and_accents(tmp_path):
    folder = tmp_path / "My Models" / "tiny é"
    folder.mkdir(parents=True)
    (folder / "config.json").touch()
    with pytest.raises(ChatuiError, match=r"lacks model\.safetensors"):
        locate("~/My Models/tiny é")
    (folder / "model.safetensors").touch()
    for name in ("~/My Models/tiny é", "My Models/tiny é/", "./My Models/tiny é/model.safetensors"):
        assert locate(name).path == folder.resolve()


@pytest.mark.parametrize("name", ["./missing", "/missing/x", "~/missing", "~nobody-here", "a/b/c", "x.gguf", "a b"])
def test_a_missing_path_is_not_looked_up_on_the_hub(hub, name):
    with pytest.raises(ChatuiError, match="no file or folder"):
        locate(name)
    assert hub.requests == []
