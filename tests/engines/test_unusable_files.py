"""A file that is not what it should be gets a message with the real cause."""

import os

import pytest

from chatui.engines import ChatuiError, LoadOptions, load
from chatui.engines.core.files import read_text
from support.model_files import SHARDS, TINY, described, model_files, write_files

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"ab" * 32 + b"\nsize 269060552\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (POINTER, "is a Git LFS pointer.*git lfs pull"),
        (POINTER.replace(b"\n", b"\r\n"), "git lfs pull"),
        (b"<!DOCTYPE html>\n<html><title>Hugging Face</title>", "is a web page"),
        (b"Access to model org/name is restricted.", "text that begins “Access to model org/name is restricted"),
        (b'{"error": "Entry not found"}', "text that begins.*Entry not found"),
    ],
)
@pytest.mark.parametrize("name", ["model.safetensors", SHARDS[1], "pytorch_model.bin", "model.gguf"])
@pytest.mark.parametrize("engine", ["auto", "transformers"])
def test_weights_that_are_really_text(tmp_path, name, content, message, engine):
    write_files(tmp_path, (model_files() if name in SHARDS else described(TINY)) | {name: content})
    is_gguf = name.endswith(".gguf")
    with pytest.raises(ChatuiError, match=f"{name} .*{message}"):
        load(tmp_path / name if is_gguf else tmp_path, LoadOptions(engine="auto" if is_gguf else engine))


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json"])
def test_other_files_that_are_pointers(tmp_path, name):
    with pytest.raises(ChatuiError, match=f"{name} is a Git LFS pointer"):
        load(write_files(tmp_path, model_files() | {name: POINTER}))


def test_a_file_just_over_a_limit(tmp_path):
    (tmp_path / "big").write_bytes(b"x" * 2_000_001)
    with pytest.raises(ChatuiError, match="2,000,001 bytes, and the limit is 2,000,000 bytes"):
        read_text(tmp_path / "big", 2_000_000)


def test_new_weights_answer_though_size_and_modification_time_are_put_back(tmp_path):
    from support.gguf_files import Types, convert_case, write_gguf

    def logits(path):
        with load(path, LoadOptions(device="cpu")) as model:
            return model.engine.feed([1, 2, 3], "last").tolist()

    _, keys, tensors = convert_case(tmp_path / "source", "llama")
    path = write_gguf(tmp_path / "model.gguf", keys, tensors, Types.Q8_0)
    old, status = logits(path), path.stat()
    changed = tensors | {name: -values for name, values in tensors.items() if "ffn_down" in name}
    other = write_gguf(tmp_path / "other.gguf", keys, changed, Types.Q8_0)
    path.write_bytes(other.read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert logits(path) == logits(other) != old
