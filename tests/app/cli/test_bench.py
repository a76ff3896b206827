"""That the benchmark runs and does its sums right. How fast anything is, no test asks."""

import json

import pytest

from chatui.app.cli import main
from chatui.engines.bench.rounds import Spread, in_turns
from chatui.engines.bench.speed import Workload, measure_speed
from chatui.engines.core.progress import Monitor
from chatui.engines.loader import load
from support.tiny_models import save_tiny_model

BRIEF = ("--rounds", "1", "--prompt-tokens", "20", "--decode-tokens", "4", "--device", "cpu")


@pytest.fixture
def chatui(capfd):
    def call(*arguments, status=0):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exited:
            main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert exited.value.code == status, err
        return out if status == 0 else err

    return call


@pytest.fixture
def model(tmp_path):
    save_tiny_model(tmp_path / "tiny", max_position_embeddings=1024)
    return tmp_path / "tiny"


def test_every_part_reports(chatui, model):
    parts = "--against", "transformers", "--depth", 0, "--depth", 140, "--quality", "--speculation", "--profile"
    report = json.loads(chatui("bench", model, *BRIEF, *parts, "--json"))
    assert [(speed["test"], speed["depth"]) for speed in report["speeds"]] == [
        ("prefill", 0),
        ("decode", 0),
        ("decode", 140),
    ]
    for speed in report["speeds"]:
        ours, *peers = (rate["median"] for rate in speed["tokens_per_s"].values())
        assert len(peers) == 2 and speed["ratios"]["transformers"]["median"] == pytest.approx(ours / max(peers))
    assert report["speeds"][1]["bandwidth_share"]["median"] > 0
    assert report["startup"]["first_token_s"]["median"] > 0 and report["peak_memory_bytes"] > 10_000_000
    assert 0 < report["quality"]["chatui"]["mean_kl"] < 0.01
    assert [task["same_reply"] for task in report["speculation"].values()] == [True, True]
    assert {"linear", "attend"} < set(report["profile"]["decode at 140"])


def test_llama_cpp_runs_the_same_model(chatui, model):
    pytest.importorskip("llama_cpp", reason="llama-cpp-python takes minutes to compile, so it is an optional extra")
    report = json.loads(chatui("bench", model, *BRIEF, "--against", "llama.cpp", "--quality", "--json"))
    assert report["quality"]["llama.cpp Q8_0"]["mean_kl"] < 0.01
    assert set(report["speeds"][1]["tokens_per_s"]) == {"chatui", "llama.cpp Q8_0", "llama.cpp Q8_0, flash"}


def test_random_weights_print_a_table(chatui):
    text = chatui("bench", "--random-weights", "tiny", "--layout", "lut2", *BRIEF)
    assert "quant lut2" in text and "Prefill of 20 tokens" in text and "Decode of 4 tokens" in text


def test_wrong_calls_are_explained(chatui, model):
    assert "Name a MODEL" in chatui("bench", status=2)
    assert "need a real model" in chatui("bench", "--random-weights", "tiny", "--quality", status=2)
    assert "Raise --context" in chatui("bench", "--random-weights", "tiny", "--depth", 9000, status=1)


def test_rivals_take_turns_in_alternating_order():
    calls = []
    samples = in_turns("", {name: lambda name=name: calls.append(name) or len(calls) for name in "ab"}, 3, Monitor())
    assert samples == {"a": [1, 4, 5], "b": [2, 3, 6]}
    assert Spread.of_ratios([2, 30, 8], [1, 10, 1]) == Spread(3, 2, 8)


def test_a_peer_is_met_at_its_best_settings(model):
    class Peer:
        def __init__(self, name, prefill_s, decode_s):
            self.name, self.time_prefill, self.time_decode = name, lambda _: prefill_s, lambda *_: decode_s

    with load(str(model)) as loaded:
        work = Workload(prompt_tokens=8, decode_tokens=8, rounds=1)
        speeds = measure_speed(loaded.engine, [Peer("peer a", 1, 4), Peer("peer b", 2, 2)], work, Monitor())
    for speed, best in zip(speeds, (8, 4), strict=True):
        assert speed.ratios["peer"].median == pytest.approx(speed.tokens_per_s["chatui"].median / best)


def test_the_cache_is_listed_and_cleared(chatui, model, chatui_home):
    load(str(model)).close()
    cache = chatui_home / "cache"
    (cache / "states").mkdir(exist_ok=True)
    (cache / "states" / "one").write_bytes(bytes(5000))
    (cache / "notes.txt").write_text("not ours")
    assert [item["kind"] for item in json.loads(chatui("cache", "--json"))] == ["packed", "states", "profiles"]
    assert f"int8    {model}" in chatui("cache")
    assert "No cached model" in chatui("cache", "clear", "other", status=1)
    chatui("cache", "clear", "TINY")
    assert [item["kind"] for item in json.loads(chatui("cache", "--json"))] == ["states", "profiles"]
    assert chatui("cache", "clear") == "Freed 5 kB.\n"
    assert json.loads(chatui("cache", "--json")) == [] and (cache / "notes.txt").exists()
