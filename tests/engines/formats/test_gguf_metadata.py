import struct
from pathlib import Path

from chatui.engines.formats.gguf.metadata import Cursor


def stored(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def test_strings_are_found_by_index_and_by_spelling():
    # The third holds the very bytes that store "<eos>".
    tokens = ["", "<eos>", stored("<eos>").decode(), "é", "<eos>x", "<eos>"]
    array = struct.pack("<IIQ", 9, 8, len(tokens)) + b"".join(map(stored, tokens))
    header = b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + stored("tokens") + array
    strings = Cursor(header, Path("model.gguf")).read_keys()["tokens"]
    assert list(strings) == tokens and len(strings) == 6 and strings[3] == "é"
    assert list(strings.indices_of("<eos>")) == [1, 5]
    assert list(strings.indices_of("é")) == [3]
    assert list(strings.indices_of("eos")) == []
