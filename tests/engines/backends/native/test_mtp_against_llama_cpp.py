"""The MTP head against llama.cpp's, on one GGUF file. Its server logs every draft."""

import json
import re
import urllib.request

import pytest

from chatui.engines.core.contract import Feed
from chatui.engines.generation.saved_states import common_length
from support.families import open_native, random_ids
from support.gguf_conversion import convert
from support.gguf_files import vocabulary_keys, write_gguf
from support.llama_server import llama_server
from support.mtp import as_extra_layer, save_with_mtp

DRAFTS = 3
ASCII = 128  # The server refuses to send a reply that is not UTF-8.


@pytest.mark.parametrize(("case", "architecture"), [("qwen3_5", "qwen35"), ("qwen3_5_moe", "qwen35moe")])
def test_drafts_are_llama_cpps(case, architecture, tmp_path):
    module, mtp = save_with_mtp(tmp_path, case, rms_norm_eps=1e-9)
    # Early versions of llama.cpp give the head the hidden state from before its norm. With no weights, that is alike.
    for norm in (module.model.norm, mtp["norm"]):
        norm.weight.data.zero_()
    config = json.loads((tmp_path / "config.json").read_text())
    keys, tensors = convert(*as_extra_layer(module, mtp, config), architecture)
    keys |= vocabulary_keys() | {f"{architecture}.nextn_predict_layers": 1}
    file, ids = write_gguf(tmp_path / "model.gguf", keys, tensors), random_ids(20)

    flags = f"--spec-type draft-mtp --spec-draft-n-max {DRAFTS} --spec-draft-p-min 0 -fa off -ctk f32 -ctv f32 -v"
    with llama_server(file, flags) as (url, log):
        body = {
            "prompt": ids,
            "n_predict": 16,
            "temperature": 0,
            "return_tokens": True,
            "ignore_eos": True,
            "logit_bias": [[token, False] for token in range(ASCII, 256)],
        }
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(f"{url}/completion", json.dumps(body).encode())
        reply = json.load(opener.open(request))["tokens"]
    logged = re.findall(rb"draft candidate +0, pos +\d+: +(\d+)", log.read_bytes())
    theirs = list(map(int, logged))

    engine, ours = open_native(file), []
    sequence, ids, position = engine.new_sequence(), ids + reply, len(ids)
    while position + DRAFTS + 2 < len(ids):
        fed = ids[len(sequence.ids) : position]
        assert engine.reserve(sequence, len(fed))
        engine.step([Feed(sequence, fed, 1)])
        drafts = [ids[position]]
        for ahead in range(DRAFTS):
            drafts.append(int(engine.predict(sequence, drafts[-1], ahead).argmax()))
        ours += drafts[1:]
        position += common_length(drafts, ids[position:])
    assert len(ours) >= 8 * DRAFTS
    assert ours == theirs[: len(ours)]
