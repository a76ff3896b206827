import argparse
import json
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from chatui.app.cli import main
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import Sampling
from support.loaded import IDS, error_from, loaded
from support.mock_hub import MockHub
from support.research_models import DIFFERENTIAL, RECURRENT, SIZES, logits_of, write_code
from support.scripted import byte_backend, generate, pieces
from support.tiny_models import write_json

SENTENCE = "Tea 🍵 with 猫と犬, naïve 😀!"
GREEDY = Sampling(temperature=0, max_tokens=100)
SMALL = {"vocab_size": 259, "width": 32, "max_seq_len": 64}


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    module = write_code(folder / "model.py", DIFFERENTIAL).DiffTransformerLLM(**SIZES)
    text = f"<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n{SENTENCE}<|im_end|>\nnot this"
    ids = torch.tensor([list(text.encode())])
    torch.set_num_threads(1)
    optimizer = torch.optim.Adam(module.parameters(), 5e-3)
    for _ in range(80):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(ids[:, :-1])[0], ids[0, 1:]).backward()
        optimizer.step()
    torch.save(module.state_dict(), folder / "model.pt")
    write_json(folder / "config.json", SIZES)
    return folder


@pytest.fixture
def recurrent(tmp_path):
    module = write_code(tmp_path / "model.py", RECURRENT).Recurrent(SMALL)
    torch.save({"model": module.state_dict(), "config": SMALL}, tmp_path / "model.pt")
    return module


def opened(folder, file="model.pt", **options):
    return loaded(folder / file, **{"code": folder / "model.py", "tokenizer": "bytes", **options})


@pytest.mark.parametrize(
    "options",
    [{}, {"tokenizer": "ByteTokenizer(special_tokens=3)"}, {"bf16": True}, {"quant": "int8"}, {"quant": "int4"}],
    ids=str,
)
def test_a_byte_level_differential_transformer_streams_its_sentence(reciter, options):
    model = opened(reciter, template="chatml", **options)
    events = generate(model, "hi", GREEDY)
    assert ("".join(pieces(events)), events[-1].finish_reason) == (SENTENCE, "stop")
    assert {"🍵", "猫"} <= set(pieces(events))
    assert (model.info.engine, model.info.quant) == ("checkpoint", options.get("quant", "none"))


def test_a_hub_repository_runs_its_code_only_when_trusted(reciter, tmp_path, monkeypatch):
    hub = MockHub()
    weights = (reciter / "model.pt").read_bytes()
    hub.repos["lab/bytes"] = {"step_9.pt": b"old", "step_10.pt": weights}
    hub.repos["lab/bytes"] |= {name: (reciter / name).read_bytes() for name in ("model.py", "config.json")}
    hub.repos["lab/words"] = {"tokenizer.json": byte_backend().to_str().encode(), "model.safetensors": b"large"}
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    try:
        with pytest.raises(ChatuiError, match="--trust-remote-code"):
            loaded("lab/bytes")
        assert "<|im_end|>" in loaded("lab/bytes", trust_remote_code=True, tokenizer="lab/words").tokenizer.controls
    finally:
        hub.stop()
    assert not {"step_9.pt", "model.safetensors"} & set(hub.downloads)
    assert generate(loaded("lab/bytes", trust_remote_code=True, template="chatml"), "hi", GREEDY)[-1].text == SENTENCE
    with pytest.raises(ChatuiError, match="not run"):
        loaded("lab/bytes")


def test_the_command_line_runs_it_and_keeps_the_codes_prints_out_of_the_reply(reciter, tmp_path, capfd, monkeypatch):
    (tmp_path / "noisy.py").write_text(DIFFERENTIAL + "print('hello from the code')")
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    flags = ["--code", f"{tmp_path}/noisy.py:DiffTransformerLLM", "--template", "chatml", "--temperature", "0"]
    with pytest.raises(SystemExit) as exited:
        main(["run", str(reciter / "model.pt"), *flags, "-p", "hi", "--json", "--device", "cpu"])
    assert (exited.value.code, json.loads(capfd.readouterr().out)["text"]) == (0, SENTENCE)


def test_without_a_cache_the_context_slides(reciter):
    module = write_code(reciter / "twin.txt", DIFFERENTIAL).DiffTransformerLLM(**SIZES)
    module.load_state_dict(torch.load(reciter / "model.pt"))
    model, ids = opened(reciter), list(range(200))
    model.engine.feed(ids[:-2], "none")
    expected = [logits_of(module, ids[end - 128 : end])[-1] for end in (199, 200)]
    np.testing.assert_allclose(model.engine.feed(ids[-2:], "all"), expected, atol=1e-4)
    assert model.engine.rewind(30) == 30
    assert len(generate(model, "hi", Sampling(max_tokens=140), ignore_eos=True)[-1].token_ids) == 140
    assert "last 128 tokens" in model.notices


def test_a_cache_is_used_after_preparing_and_dropped_when_going_back(recurrent, tmp_path):
    model = opened(tmp_path)
    recurrent.prepare_for_inference()
    assert error_from(model, logits_of(recurrent, IDS)) < 1e-5
    own = model.engine._caller.forward.module
    assert own.lengths[-3:] == [28, 1, 1]
    assert own.head.weight is own.embed.weight
    assert (model.engine.rewind(5), model.info.context) == (0, 64)


@pytest.mark.parametrize(
    ("old", "new", "notice"),
    [
        ("0 if caches is None else caches,", "0,", "did not give the same logits"),
        ("0 if caches is None else", "0 if caches is None or input_ids.shape[1] > 1 else", ""),
        ("SimpleNamespace(logits=", "dict(logits=", ""),
        ("SimpleNamespace(logits=logits, caches=state if use_cache else None)", "logits[:, -1], None", "same logits"),
    ],
)
def test_other_results_and_faulty_caches_still_give_the_right_logits(recurrent, tmp_path, old, new, notice):
    (tmp_path / "model.py").write_text(RECURRENT.replace(old, new))
    model = opened(tmp_path)
    recurrent.prepare_for_inference()
    model.engine.feed(IDS[:10], "last")
    np.testing.assert_allclose(model.engine.feed(IDS[10:], "all"), logits_of(recurrent, IDS)[10:], atol=1e-4)
    assert notice in model.notices and bool(notice) == ("again" in model.notices)


@pytest.mark.parametrize(
    ("key", "prefix", "config"),
    [
        ("model_state_dict", "", "model.json"),
        ("state_dict", "module._orig_mod.", "config.yaml"),
        ("state_dict", "net.", "namespace"),
        ("model", "_orig_mod.", "flag"),
        ("safetensors", "", "config.json"),
    ],
)
def test_weights_and_config_are_found_wherever_trainers_put_them(recurrent, tmp_path, key, prefix, config):
    weights = {prefix + name: tensor for name, tensor in recurrent.state_dict().items()}
    content, options, file = {key: weights, "loss": np.float32(1), "out": tmp_path}, {}, "model.pt"
    if config == "namespace":
        content["args"] = argparse.Namespace(**SMALL, lr=0.1)
    elif config == "flag":
        content["config"], options["config"] = {**SMALL, "width": 8}, '{"width": 32}'
    else:
        write_json(tmp_path / config, {"model": SMALL} if "yaml" in config else SMALL)
    torch.save(content, tmp_path / file)
    if key == "safetensors":
        del weights["head.weight"]
        save_file(weights, tmp_path / (file := "weights.safetensors"))
    recurrent.prepare_for_inference()
    assert error_from(opened(tmp_path, file, **options), logits_of(recurrent, IDS)) < 1e-5


@pytest.mark.parametrize("annotation", ["", ": Config"])
def test_a_package_with_a_config_class_and_its_edits_are_read(recurrent, tmp_path, annotation):
    package = tmp_path / "my lab" / "lab"
    source = RECURRENT.replace('config["vocab_size"]', "config.vocab_size").replace('config["width"]', "config.width")
    write_code(
        package / "settings.py",
        "import dataclasses\n@dataclasses.dataclass\nclass Config:\n width: int = 32\n vocab_size: int = 1",
    )
    (package / "network.py").write_text(
        "from .settings import Config" + source.replace("f, config", f"f, config{annotation}")
    )
    (package / "__init__.py").write_text("from .network import Config\nfrom lab.network import Recurrent")
    torch.save(recurrent.state_dict(), tmp_path / "model.pt")
    recurrent.prepare_for_inference()
    for code in (package, package / "network.py:Recurrent"):
        assert error_from(opened(tmp_path, code=code), logits_of(recurrent, IDS)) < 1e-5
    (package / "settings.py").write_text("raise KeyError('edited')")
    with pytest.raises(ChatuiError, match=r"settings\.py, line 1 \(KeyError"):
        opened(tmp_path, code=package / "network.py")


def test_a_constructor_that_computes_with_its_parameters_works(recurrent, tmp_path):
    (tmp_path / "model.py").write_text(
        RECURRENT.replace("self.lengths = []", "self.lengths = [self.mix.bias[0].item()]")
    )
    recurrent.prepare_for_inference()
    assert error_from(opened(tmp_path), logits_of(recurrent, IDS)) < 1e-5


@pytest.mark.parametrize(("head", "bypassed"), [("self.head(x)", False), ("x @ self.embed.weight.T", True)])
def test_torchs_own_layers_are_packed_and_a_weight_used_directly_is_noticed(tmp_path, head, bypassed):
    source = f"""
from torch import nn
class Tiny(nn.Module):
    def __init__(self, vocab_size, width=64, max_len=64):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        self.layer = nn.TransformerEncoderLayer(width, 2, 128, batch_first=True)
    def forward(self, ids):
        x = self.layer(self.embed(ids), nn.Transformer.generate_square_subsequent_mask(ids.shape[1]))
        return {head}
"""
    module = write_code(tmp_path / "model.py", source).Tiny(259)
    torch.save(module.state_dict(), tmp_path / "model.pt")
    model = opened(tmp_path, quant="int8")
    assert 0 < error_from(model, logits_of(module, IDS)) < 0.02
    assert ("weights of 1 packed layer" in model.notices, "packed layer" in model.notices) == (bypassed, bypassed)


def test_overwriting_the_file_does_not_change_a_loaded_model(recurrent, tmp_path):
    model = opened(tmp_path)
    with (tmp_path / "model.pt").open("r+b") as file:
        file.write(bytes((tmp_path / "model.pt").stat().st_size))
    recurrent.prepare_for_inference()
    assert error_from(model, logits_of(recurrent, IDS)) < 1e-5


def test_every_missing_and_misshapen_tensor_is_listed(reciter, tmp_path):
    with pytest.raises(
        ChatuiError, match=r"Missing: blocks\.2\.lambdas;.*blocks\.1\.mlp\.2\.weight is \[64, 128\], not"
    ):
        opened(reciter, config='{"num_layers": 3, "ffn_hidden_dim": 96}')
    assert "blocks.1.lambdas" in opened(reciter, config='{"num_layers": 1}').notices


def test_defaults_give_the_context_and_a_misnamed_setting_is_noticed(reciter, tmp_path):
    (tmp_path / "model.py").write_text(
        DIFFERENTIAL.replace("max_seq_len,", "seq_len,")
        .replace("seq_len, dropout", "seq_len=99, dropout")
        .replace("max_seq_len", "seq_len")
    )
    model = opened(reciter, code=tmp_path / "model.py", config='{"max_seq_len": 0.5}')
    assert "seq_len keeps its default of 99: the config has only max_seq_len" in model.notices
    assert "last 99 tokens" in model.notices


def test_the_vocabulary_size_is_taken_from_the_embedding(reciter):
    model = opened(reciter, config='{"vocab_size": 256}')
    assert model.info.vocab_size == 259
    assert "vocab_size is 256, but the embedding has 259" in model.notices


def test_code_runs_only_when_it_is_named_or_trusted(recurrent, tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "model.py").write_text(f"{RECURRENT}\nopen({str(marker)!r}, 'w').close()")
    byte_backend().save(str(tmp_path / "lab_tokenizer.json"))
    with pytest.raises(ChatuiError, match=r"--code.*not run: .*model\.py:Recurrent"):
        loaded(tmp_path / "model.pt")
    assert not marker.exists()
    assert "lab_tokenizer.json" in loaded(tmp_path / "model.pt", trust_remote_code=True).notices
    assert marker.exists()


@pytest.mark.parametrize(
    ("options", "source", "message"),
    [
        ({"code": "./nowhere.py"}, RECURRENT, "no Python file or package"),
        ({}, "def broken(:", "SyntaxError"),
        ({}, "import a_package_that_is_absent", "Install a_package_that_is_absent"),
        ({}, "raise SystemExit(2)", "__main__"),
        ({}, RECURRENT + RECURRENT.replace("Recurrent", "Twin"), "defines Recurrent, Twin"),
        ({}, DIFFERENTIAL, "needs embed_dim, num_layers, num_heads, ffn_hidden_dim, which no config"),
        ({}, RECURRENT.replace("logits=logits", "scores=logits"), "without logits"),
        ({"tokenizer": "Absent"}, RECURRENT, "has no Absent"),
        ({"tokenizer": "Recurrent(open('x'))"}, RECURRENT, "plain values"),
        ({"tokenizer": "./absent.json"}, RECURRENT, "no tokenizer at"),
        ({"tokenizer": ""}, RECURRENT, "--tokenizer: bytes"),
        ({"config": "{width"}, RECURRENT, "not a valid config"),
        ({"engine": "native"}, RECURRENT, "Leave out --engine"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_each_mistake_gets_a_message(recurrent, tmp_path, options, source, message):
    (tmp_path / "model.py").write_text(source)
    with pytest.raises(ChatuiError, match=message):
        opened(tmp_path, **options)
