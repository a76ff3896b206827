import os
import shutil
from types import SimpleNamespace

import pytest

from chatui.engines import load
from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.core.progress import Monitor
from chatui.engines.sources.catalogue import models_on_disk
from chatui.engines.sources.hub import client
from chatui.engines.sources.hub.delete import delete_download
from chatui.engines.sources.hub.download import download_tokenizer
from chatui.engines.sources.hub.file_selection import needed_files
from chatui.engines.sources.hub.names import HubName, parse_hub_name
from chatui.engines.sources.hub.repos import search
from chatui.engines.sources.locate import locate
from support.model_files import SHARDS, gguf_start, model_files

NEEDED = model_files(padding=3_000_000)
UNNEEDED = ("pytorch_model.bin", "onnx/model.safetensors", "consolidated.safetensors", "vocab.json", "model.py")
SPLIT = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
GGUFS = {name: gguf_start() + name.encode() for name in ("m-Q4_K_M.gguf", "m-Q2_K.gguf", "mmproj-F16.gguf", *SPLIT)}


@pytest.fixture(autouse=True)
def repos(hub):
    hub.repos["org/tiny"] = NEEDED | dict.fromkeys(UNNEEDED, b"x")
    hub.repos["org/m-GGUF"] = GGUFS


def listed():
    return [(model.name, model.complete) for model in models_on_disk()]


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


@pytest.mark.parametrize("fault", ["stopped", "silent"])
def test_without_the_hub_a_downloaded_model_loads_and_another_gets_a_short_message(hub, monkeypatch, fault):
    locate("org/tiny")
    hub.requests.clear()
    hub.silent = True
    if fault == "stopped":
        hub.stop()
    for name in (" org/tiny ", "https://huggingface.co/org/tiny"):
        with load(name) as model:
            assert model.name == "org/tiny"
    assert listed() == [("org/tiny", True)]
    assert hub.requests == []
    monkeypatch.setattr(client, "ANSWER_TIMEOUT_S", 0.2)
    with pytest.raises(ChatuiError, match=r"^org/other is not wholly on this machine.*Check the network"):
        load("org/other")


def test_a_broken_download_is_never_loaded_and_a_retry_fetches_the_rest(hub):
    hub.cut.add(SHARDS[1])
    for _ in range(2):
        with pytest.raises(ChatuiError, match="finished files are kept"):
            load("org/tiny")
        assert listed() == [("org/tiny", False)]
    hub.cut.clear()
    hub.downloads.clear()
    events = []
    with load("org/tiny", monitor=Monitor(events.append)) as model:
        assert model.info.engine == "native"
    assert hub.downloads == SHARDS[1:]
    assert {event.total for event in events if event.stage == "Downloading"} == {
        sum(len(NEEDED[n]) for n in SHARDS[1:])
    }


def test_a_download_is_cancelled_inside_a_file(hub, tmp_path):
    monitor = Monitor(lambda event: event.done > 4_000_000 and monitor.cancel())
    with pytest.raises(Cancelled):
        locate("org/tiny", monitor)
    assert [(model.size, model.complete) for model in models_on_disk()] == [(len(NEEDED[SHARDS[0]]), False)]


def test_a_wait_for_a_silent_hub_can_be_cancelled(hub):
    hub.silent = True
    monitor = Monitor(lambda _: monitor.cancel())
    with pytest.raises(Cancelled):
        locate("org/tiny", monitor)


def test_what_a_killed_download_left_is_removed_but_not_a_running_one(tmp_path):
    blobs = tmp_path / "hub/models--org--tiny/blobs"
    blobs.mkdir(parents=True)
    for name in ("old.incomplete", "running.incomplete"):
        (blobs / name).touch()
    os.utime(blobs / "old.incomplete", (0, 0))
    locate("org/tiny")
    assert [path.name for path in blobs.glob("*.incomplete")] == ["running.incomplete"]


def test_disk_space_is_checked_first(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5_000_000))
    with pytest.raises(ChatuiError, match=r"needs 9 MB in .* 5 MB is free"):
        locate("org/tiny")
    assert hub.downloads == []


def test_gated_and_unknown_models_get_their_own_messages(hub, monkeypatch):
    hub.gated.add("org/tiny")
    with pytest.raises(ChatuiError, match=r"gated model\. Log in with `hf auth login`"):
        load("org/tiny")
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    with pytest.raises(ChatuiError, match="Accept its terms"):
        load("org/tiny")
    with pytest.raises(ChatuiError, match=r"no model named org/tinny.*Check the name"):
        load("org/tinny")


def test_a_repository_without_usable_weights_is_not_downloaded(hub):
    hub.repos["org/other"] = {"config.json": b"{}", "model.onnx": b"x"}
    with pytest.raises(ChatuiError, match="safetensors"):
        locate("org/other")
    assert hub.downloads == []


def test_each_kind_of_repository_has_its_own_needed_files():
    def needed(*names, with_code=False):
        return needed_files(HubName("a/b"), names, with_code)

    old = ["config.json", "vocab.json", "model.py", "pytorch_model.bin"]
    assert needed(*old) == ["config.json", "vocab.json", "pytorch_model.bin"]
    assert needed(*old, with_code=True) == old
    adapter = ["adapter_config.json", "adapter_model.safetensors"]
    assert needed(*adapter, "adapter_model.bin", "optimizer.pt") == adapter
    assert needed("net.py", "step_9.pt", "step_10.pt", with_code=True) == ["net.py", "step_10.pt"]
    with pytest.raises(ChatuiError, match="--trust-remote-code"):
        needed("net.py", "step_9.pt")


def test_a_tokenizer_comes_alone_and_is_not_an_unfinished_model():
    assert {path.name for path in download_tokenizer("org/tiny", Monitor()).iterdir()} == {
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert listed() == []


def test_one_gguf_model_is_fetched_by_any_of_its_names(hub):
    source = locate("org/m-GGUF")
    assert (source.name, hub.downloads) == ("org/m-GGUF:Q4_K_M", ["m-Q4_K_M.gguf"])
    assert locate("org/m-GGUF:q8_0").path.read_bytes() == GGUFS[SPLIT[0]]
    assert hub.downloads[1:] == SPLIT
    hub.requests.clear()
    for name in ("org/m-GGUF:q4_k_m", "https://huggingface.co/org/m-GGUF/blob/main/m-Q4_K_M.gguf", "hf.co/org/m-GGUF"):
        assert locate(name) == source
    assert hub.requests == []
    with pytest.raises(ChatuiError, match=r"no GGUF file for Q9. It has Q8_0, Q2_K, Q4_K_M\."):
        locate("org/m-GGUF:Q9")


def test_deleting_a_model_frees_its_blobs_and_spares_the_others(tmp_path):
    sources = [locate(name) for name in ("org/m-GGUF:Q8_0", "org/m-GGUF:Q4_K_M", "org/tiny")]
    while sources:
        source = sources.pop(0)
        delete_download(parse_hub_name(source.name), source.path)
        assert listed() == [(other.name, True) for other in sources]
        assert len(list(tmp_path.glob("hub/models--org--m-GGUF/blobs/*"))) == (len(sources) == 2)
    assert list(tmp_path.glob("hub/models--*")) == []


def test_search_gives_chat_models_with_downloads_licence_and_gating(hub):
    hub.repos["org/embedder"] = {}
    hub.cards = {
        "org/embedder": {"pipeline_tag": "feature-extraction"},
        "org/m-GGUF": {"downloads": 7, "pipeline_tag": None},
    }
    hub.gated.add("org/tiny")
    found = [(repo.id, repo.downloads, repo.licence, repo.gated) for repo in search("org", Monitor())]
    assert found == [("org/m-GGUF", 7, "apache-2.0", False), ("org/tiny", 0, "apache-2.0", True)]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("https://huggingface.co/a/b/", "a/b"),
        ("huggingface.co/a/b/tree/main?library=transformers#usage", "a/b"),
        ("https://huggingface.co/a/b/blob/main/config.json", "a/b"),
        ("https://huggingface.co/a/b/discussions/3", "a/b"),
        ("https://hf.co/a/b/resolve/main/Q8/x%20y.gguf?download=true", "a/b:Q8/x y.gguf"),
        ("https://huggingface.co/a/b?show_file_info=x.gguf", "a/b:x.gguf"),
        ("hf.co/a/b:Q4_0", "a/b:Q4_0"),
        ("https://huggingface.co/datasets/a/b", "None"),
        ("https://huggingface.co.example/a/b", "None"),
    ],
)
def test_pasted_addresses(text, name):
    assert str(parse_hub_name(text)) == name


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
        load(name)
    assert hub.requests == []


def test_a_folder_of_several_gguf_models_says_which_it_took(tmp_path):
    events = []
    for name in ("m-Q8_0.gguf", "mmproj-F16.gguf", "m-Q4_K_M.gguf"):
        assert events == []
        (tmp_path / name).write_bytes(gguf_start())
        source = locate(str(tmp_path), Monitor(events.append))
    assert source.path.name == "m-Q4_K_M.gguf"
    assert "holds 2 GGUF models. Using m-Q4_K_M.gguf" in events[0].text
