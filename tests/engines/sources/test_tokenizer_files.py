import shutil

import pytest

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.sources.tokenizer_files import read_tokenizer
from support.scripted import byte_backend
from support.tiny_models import write_json


def test_an_older_tokenizer_is_converted_once(distilgpt2_folder, tmp_path, monkeypatch):
    import transformers

    for name in ("config.json", "vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copy(distilgpt2_folder / name, tmp_path)
    text = "Hello,  wörld 123"
    expected = read_tokenizer(distilgpt2_folder, LoadOptions()).encode(text)
    assert read_tokenizer(tmp_path, LoadOptions()).encode(text) == expected
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", None)
    assert read_tokenizer(tmp_path, LoadOptions()).encode(text) == expected


def test_tokens_that_only_the_config_declares_are_added(tmp_path):
    byte_backend().save(str(tmp_path / "tokenizer.json"))
    declared = {"259": {"content": "<end>", "special": True}}
    write_json(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": declared, "eos_token": declared["259"]})
    tokenizer = read_tokenizer(tmp_path, LoadOptions())
    assert tokenizer.controls[tokenizer.named_tokens["eos_token"]] == 259


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    backend = byte_backend()
    backend.enable_truncation(2)
    backend.enable_padding(length=8)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert bytes(read_tokenizer(tmp_path, LoadOptions()).encode("hello")) == b"hello"


def test_a_folder_without_a_tokenizer_is_explained(tmp_path):
    with pytest.raises(ChatuiError, match="has no tokenizer"):
        read_tokenizer(tmp_path, LoadOptions())
