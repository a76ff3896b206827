"""A load opens its files once, and keeps what the user asked for apart from what it found."""

import json
import shutil

import pytest

from chatui.engines import LoadOptions, load
from chatui.engines.core.contract import ModelSource
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.gguf import header
from chatui.engines.hardware import apple, cuda
from chatui.engines.models.checkpoints import Checkpoint
from chatui.engines.planning.estimates import expected_plan
from chatui.engines.planning.local_profile import named_profile, profile_of
from chatui.engines.planning.machine import this_machine
from chatui.engines.planning.profile_reader import from_files
from chatui.engines.sources.model_files import GgufFiles, ModelFiles, PickleFiles, files_at
from chatui.engines.sources.resolve import resolve
from support.gguf_files import Types, convert_case, write_gguf
from support.model_files import model_files, put_in_ollama, write_files


@pytest.fixture
def gguf(tmp_path):
    _, keys, tensors = convert_case(tmp_path / "source", "llama")
    return write_gguf(tmp_path / "m.gguf", keys, tensors, Types.Q8_0)


def counted(monkeypatch, owner, name, function=None):
    calls, function = [], function or getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **keywords: calls.append(args) or function(*args, **keywords))
    return calls


@pytest.mark.parametrize("quant", ["auto", "int4"])
def test_a_gguf_load_reads_its_header_and_builds_its_checkpoint_once(quant, gguf, monkeypatch):
    parses = counted(monkeypatch, header, "_parse_file")
    checkpoints = counted(monkeypatch, Checkpoint, "__init__")
    for loads in (1, 2):  # With every disk cache cold, then warm.
        load(gguf, LoadOptions(device="cpu", quant=quant, threads=1)).close()
        assert (len(parses), len(checkpoints)) == (loads, loads)
    cached = profile_of(gguf)
    assert len(parses) == 2  # The load left its profile for the picker.
    assert cached == from_files(files_at(gguf))


def test_a_first_download_asks_about_the_repository_and_chooses_the_device_once(hub, monkeypatch):
    hub.repos["org/tiny"] = model_files()
    monkeypatch.setattr(apple, "has_gpu", lambda: False)
    searches = counted(monkeypatch, cuda, "visible_gpus", list)
    load("org/tiny", LoadOptions(threads=1)).close()
    assert (hub.requests.count("/api/models/org/tiny"), len(searches)) == (1, 1)


def test_the_files_know_their_kind(gguf, tmp_path):
    folder = write_files(tmp_path / "tiny", model_files())
    (folder / "step_5.pt").touch()

    def kind(path, **options):
        return type(resolve(str(path), LoadOptions(**options), Monitor()))

    assert (kind(gguf), kind(folder), kind(folder / "config.json")) == (GgufFiles, ModelFiles, ModelFiles)
    assert kind(folder / "step_5.pt", code="model.py") is PickleFiles


def test_what_was_found_does_not_overwrite_what_was_asked_for(tmp_path):
    run = write_files(tmp_path.resolve() / "run", model_files())
    step = run / "checkpoint-5"
    step.mkdir()
    for path in [run / "config.json", *run.glob("model*")]:
        shutil.move(path, step)
    options = LoadOptions()
    files = resolve(str(run), options, Monitor())
    assert files.options is options and options == LoadOptions()
    assert (files.path, files.tokenizer_folder) == (step, run)
    assert files.chat_template(Monitor()).name == f"in {run / 'tokenizer_config.json'}"


def test_the_picker_and_the_load_both_take_ollama_s_context(gguf, tmp_path):
    root, place = tmp_path / ".ollama/models", "registry.ollama.ai/library/tiny/latest"
    manifest, layers = root / "manifests" / place, []
    for kind, data in (("params", b'{"num_ctx": 96}'), ("model", gguf.read_bytes())):
        blob = put_in_ollama(root, place, data, kind)
        layers += json.loads(manifest.read_text())["layers"]
    manifest.write_text(json.dumps({"layers": layers}))
    options = LoadOptions(device="cpu", threads=1)
    shown = expected_plan(named_profile(ModelSource("ollama:tiny:latest", blob)), this_machine(options), options)
    with load("ollama:tiny", options) as model:
        assert model.info.context == shown.context == 96
