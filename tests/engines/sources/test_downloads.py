import json
import os
import shutil
from types import SimpleNamespace

import pytest

from chatui.engines import LoadOptions, load
from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.core.progress import Monitor
from chatui.engines.sources.catalogue import models_on_disk
from chatui.engines.sources.hub import client
from chatui.engines.sources.hub.cache import hub_cache_folder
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
        with pytest.raises(ChatuiError, match="what has arrived is kept"):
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
    for name in ("old.1f.incomplete", "resumable.incomplete"):
        (blobs / name).touch()
        os.utime(blobs / name, (0, 0))
    (blobs / "running.2e.incomplete").touch()
    locate("org/tiny")
    assert sorted(path.stem for path in blobs.glob("*.incomplete")) == ["resumable", "running.2e"]


def cancel_in_the_first_shard():
    monitor = Monitor(lambda event: event.done > 2_000_000 and monitor.cancel())
    with pytest.raises(Cancelled):
        locate("org/tiny", monitor)


def downloaded_files():
    return {path.name: path.read_bytes() for path in locate("org/tiny").path.iterdir()}


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_cancelled_file_goes_on_where_it_stopped(hub, honours_ranges):
    cancel_in_the_first_shard()
    hub.honours_ranges, hub.sent = honours_ranges, 0
    assert downloaded_files() == NEEDED
    assert (hub.sent < sum(len(NEEDED[name]) for name in SHARDS) - 1_500_000) == honours_ranges


def test_a_file_that_changed_meanwhile_is_not_continued(hub):
    cancel_in_the_first_shard()
    hub.repos["org/tiny"][SHARDS[0]] = changed = NEEDED[SHARDS[0]][::-1]
    assert downloaded_files()[SHARDS[0]] == changed
    assert not list(hub_cache_folder().glob("*/blobs/*.*"))


@pytest.mark.parametrize("others", [[], ["org/m-GGUF:Q2_K"]])
def test_a_cancelled_gguf_file_is_listed_and_can_be_deleted(hub, others):
    hub.repos["org/m-GGUF"] = GGUFS | {"m-Q4_K_M.gguf": gguf_start() + bytes(3_000_000)}
    for name in others:
        locate(name)
    monitor = Monitor(lambda event: event.done > 1_000_000 and monitor.cancel())
    with pytest.raises(Cancelled):
        locate("org/m-GGUF:Q4_K_M", monitor)
    (unfinished,) = [model for model in models_on_disk() if not model.complete]
    assert unfinished.name == "org/m-GGUF:Q4_K_M"
    delete_download(HubName("org/m-GGUF", "Q4_K_M"), unfinished.path)
    assert listed() == [(name, True) for name in others]
    assert not list(hub_cache_folder().glob("*/blobs/*.*"))


def test_a_connection_that_keeps_dropping_still_gets_there(hub):
    hub.drops_after = 300_000
    assert downloaded_files() == NEEDED


def test_a_file_that_is_too_large_for_one_request_comes_in_ranges(hub, monkeypatch):
    hub.longest_reply = 1_000_000
    monkeypatch.setattr("chatui.engines.sources.hub.blobs.LONGEST_RANGE", 1_000_000)
    assert downloaded_files() == NEEDED


@pytest.mark.parametrize("header", [{"Retry-After": "42"}, {"RateLimit": '"resolvers";r=0;t=42'}])
def test_too_many_requests_wait_as_told(hub, monkeypatch, header):
    waits, events = [], []
    monkeypatch.setattr("chatui.engines.sources.hub.blobs._wait", lambda seconds, _: waits.append(seconds))
    hub.limits[SHARDS[1]] = hub.limits[""] = header
    with pytest.raises(ChatuiError, match="Try again in 42 s"):
        locate("org/tiny")
    locate("org/tiny", Monitor(events.append))
    assert waits == [42]
    assert "Waiting 42 s, as the Hub asks" in [event.stage for event in events]


def test_the_index_names_the_shards(hub):
    index = "model.safetensors.index.json"
    files = {name.replace("model-", "layers-"): data for name, data in NEEDED.items()}
    hub.repos["org/tiny"] = files | {index: NEEDED[index].replace(b'"model-', b'"layers-')}
    with load("org/tiny") as model:
        assert model.info.engine == "native"
    hub.repos["org/short"] = {name: data for name, data in NEEDED.items() if name != SHARDS[1]}
    with pytest.raises(ChatuiError, match=f"org/short lacks {SHARDS[1]}"):
        locate("org/short")


def test_an_index_from_before_a_conversion_gives_way_to_a_whole_set_of_shards(hub):
    index = "model.safetensors.index.json"
    hub.repos["org/tiny"][index] = NEEDED[index].replace(b"-of-0", b"-of-1")
    with load("org/tiny") as model:
        assert model.info.engine == "native"


@pytest.mark.parametrize("drafter", ["dflash", "eagle3", "dspark", "mtp"])
def test_a_drafter_is_never_taken_for_the_model(hub, drafter):
    hub.repos["org/m-GGUF"] = dict.fromkeys([f"{drafter}-m-Q8_0.gguf", "m-MXFP4.gguf"], gguf_start())
    assert locate("org/m-GGUF").path.name == "m-MXFP4.gguf"


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({"model_type": "novel"}, {}, "'novel', which transformers .* does not know"),
        ({"model_type": "novel"}, {"ignore_memory": True}, "does not know"),
        ({"model_type": "t5"}, {}, "not as one that continues a text"),
        ({"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "model.Model"}}, {}, "--trust-remote-code"),
        ({"model_type": "gpt2", "quantization": {"bits": 4, "group_size": 64}}, {}, "gpt2.*quantized for MLX"),
        ({"quantization_config": {"quant_method": "novel"}}, {}, "quantized with novel"),
        ({"model_type": "gpt2"}, {"engine": "native"}, "gpt2"),
    ],
    ids=str,
)
def test_what_would_not_load_is_refused_before_the_download(hub, changes, options, reason):
    hub.repos["org/tiny"]["config.json"] = json.dumps(json.loads(NEEDED["config.json"]) | changes).encode()
    with pytest.raises(ChatuiError, match=f"was not downloaded.*{reason}"):
        load("org/tiny", LoadOptions(**options))
    assert hub.downloads == []


def test_a_model_without_a_tokenizer_is_refused_before_the_download(hub):
    hub.repos["org/tiny"] = {name: data for name, data in NEEDED.items() if "tokenizer" not in name}
    with pytest.raises(ChatuiError, match=r"was not downloaded\. It has no tokenizer"):
        load("org/tiny")
    assert hub.downloads == []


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
        return needed_files(HubName("a/b"), names, lambda index: [], with_code)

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
    assert (source.name, hub.downloads) == ("org/m-GGUF:Q4_K_M", ["mmproj-F16.gguf", "m-Q4_K_M.gguf"])
    assert locate("org/m-GGUF:q8_0").path.read_bytes() == GGUFS[SPLIT[0]]
    assert hub.downloads[2:] == SPLIT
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
        assert len(list(tmp_path.glob("hub/models--org--m-GGUF/blobs/*"))) == (2 if len(sources) == 2 else 0)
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
