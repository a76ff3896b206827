import shutil

import pytest

from chatui.engines.core.errors import ChatuiError
from chatui.engines.sources.model_files import files_at
from support.scripted import byte_backend
from support.tiny_models import write_json


def test_an_older_tokenizer_is_converted_once(distilgpt2_folder, tmp_path, monkeypatch):
    import transformers

    for name in ("config.json", "vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copy(distilgpt2_folder / name, tmp_path)
    text = "Hello,  wörld 123"
    expected = files_at(distilgpt2_folder).tokenizer.encode(text)
    assert files_at(tmp_path).tokenizer.encode(text) == expected
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", None)
    assert files_at(tmp_path).tokenizer.encode(text) == expected


def test_tokens_that_only_the_config_declares_are_added(tmp_path):
    byte_backend().save(str(tmp_path / "tokenizer.json"))
    declared = {"259": {"content": "<end>", "special": True}}
    write_json(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": declared, "eos_token": declared["259"]})
    tokenizer = files_at(tmp_path).tokenizer
    assert tokenizer.controls[tokenizer.named_tokens["eos_token"]] == 259


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    backend = byte_backend()
    backend.enable_truncation(2)
    backend.enable_padding(length=8)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert bytes(files_at(tmp_path).tokenizer.encode("hello")) == b"hello"


def test_a_folder_without_a_tokenizer_is_explained(tmp_path):
    with pytest.raises(ChatuiError, match="has no tokenizer"):
        _ = files_at(tmp_path).tokenizer
