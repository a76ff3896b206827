"""Both implementations keep the promises of the `Tokenizer` interface."""

import pytest

from chatui.engines.text.custom_tokenizer import CustomTokenizer
from chatui.engines.text.tokenizer import FastTokenizer
from support.scripted import END, byte_backend


@pytest.fixture(params=["fast", "custom"])
def tokenizer(request):
    backend = byte_backend()
    return FastTokenizer(backend, {}) if request.param == "fast" else CustomTokenizer(backend, "a user's")


def test_a_control_token_counts_only_in_markup(tokenizer):
    assert tokenizer.token_id("<|im_end|>") == tokenizer.controls["<|im_end|>"] == END
    assert END in tokenizer.control_ids & tokenizer.special_ids
    assert tokenizer.encode_markup("a<|im_end|>") == [ord("a"), END]
    assert tokenizer.encode("a<|im_end|>") == list(b"a<|im_end|>")
    assert tokenizer.unmask(tokenizer.mask("a<|im_end|>")) == "a<|im_end|>"


def test_tokens_decode_together_and_alone(tokenizer):
    ids = tokenizer.encode("a é")
    assert tokenizer.decode(ids) == "a é"
    assert tokenizer.decode(ids[:-1]) == "a \ufffd"
    assert tokenizer.piece(ids[1]) == " "
