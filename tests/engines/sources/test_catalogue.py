import json
import os

import pytest

from chatui.engines.core.errors import ChatuiError
from chatui.engines.sources.catalogue import models_on_disk
from chatui.engines.sources.catalogue.folders import add_folder, added_folders, remove_folder
from chatui.engines.sources.locate import locate
from support.model_files import TINY, described, gguf_start, model_files, put_in_hub_cache, put_in_ollama, write_files

LIBRARY = "registry.ollama.ai/library"


def state(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def test_every_program_s_models_are_listed_by_names_that_lead_back_to_them(hub, tmp_path, monkeypatch):
    put_in_hub_cache(tmp_path / "hub", "org/tiny", model_files())
    put_in_hub_cache(tmp_path / "hub", "org/g", {"g-Q4_0.gguf": gguf_start(), "g-Q8_0.gguf": gguf_start()})
    for place in (f"{LIBRARY}/llama3/latest", f"{LIBRARY}/llama3/8b", "hf.co/org/x/Q4_K_M"):
        put_in_ollama(tmp_path / ".ollama/models", place, gguf_start())
    write_files(tmp_path, {".lmstudio/models/maker/studio/studio-Q6_K.gguf": gguf_start()})
    write_files(tmp_path, {"llama/org_flat_flat-F16.gguf": gguf_start()})
    put_in_hub_cache(tmp_path / "llama", "org/new", {"new-Q2_K.gguf": gguf_start()})
    monkeypatch.setenv("LLAMA_CACHE", "~/llama")
    write_files(tmp_path / "mine/deep/run é", model_files())
    (tmp_path / "mine/deep/loop").symlink_to(tmp_path / "mine")
    before = state(tmp_path)
    models = models_on_disk([tmp_path / "mine", tmp_path / ".lmstudio", tmp_path / "gone"])
    assert [(model.place, model.label, model.format) for model in models] == [
        ("Hugging Face", "org/g:Q4_0", "GGUF Q4_0"),
        ("Hugging Face", "org/g:Q8_0", "GGUF Q8_0"),
        ("Hugging Face", "org/tiny", "safetensors"),
        ("Ollama", "hf.co/org/x:Q4_K_M", "GGUF"),
        ("Ollama", "llama3:8b", "GGUF"),
        ("Ollama", "llama3:latest", "GGUF"),
        ("LM Studio", "studio-Q6_K", "GGUF Q6_K"),
        ("llama.cpp", "org/new:Q2_K", "GGUF Q2_K"),
        ("llama.cpp", "org_flat_flat-F16", "GGUF F16"),
        ("Your folders", "deep/run é", "safetensors"),
    ]
    for model in models:
        source = locate(model.name)
        assert (source.name, source.path, model.complete) == (model.name, model.path, True)
    assert locate("llama3").name == "ollama:llama3:latest"
    assert (state(tmp_path), hub.requests) == (before, [])


def test_lm_studio_s_pointer_and_setting_are_followed(tmp_path):
    settings = json.dumps({"downloadsFolder": str(tmp_path / "disk")}).encode()
    files = {".lmstudio-home-pointer": b"~/moved\n", "moved/settings.json": settings, "disk/a/b/c.gguf": gguf_start()}
    write_files(tmp_path, files | {".lmstudio/models/a/b/stale.gguf": gguf_start()})
    assert [model.label for model in models_on_disk()] == ["c"]


def test_what_cannot_chat_is_left_out(tmp_path):
    weights = {"model.safetensors": b"x"}
    for name, changes in {
        "bert": {"architectures": ["BertModel"], "model_type": "bert"},
        "t5": {"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True},
        "reward": {"architectures": ["LlamaForSequenceClassification"]},
    }.items():
        put_in_hub_cache(tmp_path / "hub", f"org/{name}", described(TINY | changes) | weights)
    put_in_hub_cache(tmp_path / "hub", "org/embedder", described(TINY) | weights | {"modules.json": b"[]"})
    ggufs = {
        "mmproj-F16.gguf": gguf_start("clip"),
        "eyes.gguf": gguf_start("clip"),
        "e.gguf": gguf_start(pooling_type=3),
    }
    put_in_hub_cache(tmp_path / "hub", "org/parts", ggufs)
    put_in_ollama(tmp_path / ".ollama/models", f"{LIBRARY}/nomic/latest", gguf_start("nomic-bert"))
    put_in_ollama(tmp_path / ".ollama/models", f"{LIBRARY}/tensors/latest", b"x", kind="tensor")
    assert models_on_disk() == []


def test_unfinished_downloads_are_marked(tmp_path):
    put_in_hub_cache(tmp_path / "hub", "org/bare", described(TINY))
    put_in_hub_cache(tmp_path / "hub", "org/split", {"s-Q8_0-00001-of-00002.gguf": gguf_start()})
    put_in_ollama(tmp_path / ".ollama/models", f"{LIBRARY}/gone/latest", gguf_start()).unlink()
    write_files(tmp_path, {".lmstudio/models/a/b/downloading_c.gguf.part": b"GG"})
    assert [(model.label, model.complete) for model in models_on_disk()] == [
        (label, False) for label in ("org/bare", "org/split:Q8_0", "gone:latest", "c")
    ]
    with pytest.raises(ChatuiError, match="ollama pull gone:latest"):
        locate("ollama:gone")


def test_unreadable_models_are_marked_and_hide_none_of_500_others(tmp_path):
    for number in range(500):
        put_in_hub_cache(tmp_path / "hub", f"org/m{number}", {"m.gguf": gguf_start()})
    put_in_hub_cache(tmp_path / "hub", "bad/config", {"config.json": b"\0"})
    put_in_hub_cache(tmp_path / "hub", "bad/index", described(TINY) | {"model.safetensors.index.json": b"[]"})
    put_in_hub_cache(tmp_path / "hub", "bad/gguf", {"m.gguf": gguf_start()[:40]})
    write_files(
        tmp_path, {f".ollama/models/manifests/{LIBRARY}/bad/latest": b'{"layers": 3}', "hub/models--a--file": b""}
    )
    os.mkfifo(put_in_hub_cache(tmp_path / "hub", "bad/pipe", {"x": b""}) / "config.json")
    models = models_on_disk()
    assert [model.label for model in models if model.fault] == [
        "bad/config",
        "bad/gguf:m.gguf",
        "bad/index",
        "bad:latest",
    ]
    assert len(models) == 504


def test_added_folders_live_in_the_config_file_beside_the_user_s_own_lines(tmp_path, chatui_home):
    own = '# mine\ntemperature = 0.5 # warm\n\n[models]\nfolders = ["~/a"]\n'
    write_files(chatui_home, {"config.toml": own.encode()})
    for _ in range(2):
        add_folder(tmp_path)
    assert added_folders() == [tmp_path / "a", tmp_path]
    remove_folder(tmp_path)
    assert (chatui_home / "config.toml").read_text() == own
