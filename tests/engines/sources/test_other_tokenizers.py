"""Folders that have no tokenizer.json."""

import base64
import json

import sentencepiece

from chatui.engines import LoadOptions
from chatui.engines.sources.tokenizer_files import folder_tokenizer

TEXT = "the cat sat on  a mat 🙂\n42"


def test_sentencepiece(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a man, a plan and a canal"] * 9),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = folder_tokenizer(tmp_path, LoadOptions())
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert tokenizer.start_ids + tokenizer.encode(TEXT) == own.encode(TEXT, add_bos=True)


def test_tekken(tmp_path):
    pieces = [bytes([byte]) for byte in range(256)] + [b"at", b" c", b" cat"]
    tekken = {
        "config": {"pattern": r" ?\p{L}+|\S|\s", "default_vocab_size": 269, "default_num_special_tokens": 10},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = folder_tokenizer(tmp_path, LoadOptions())
    assert tokenizer.start_ids + tokenizer.encode("a cat") == [1, 10 + ord("a"), 10 + 258]
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    assert tokenizer.named_tokens["eos_token"] == "</s>"
