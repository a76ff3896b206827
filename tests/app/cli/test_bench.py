"""That the benchmark runs and does its sums right. How fast anything is, no test asks."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from chatui.app.cli import main
from chatui.engines.bench import parallel
from chatui.engines.bench.llama_cpp_peer import LlamaCppEngine, LlamaCppModel, llama_cpp_parallel_contenders
from chatui.engines.bench.peer_file import peer_file
from chatui.engines.bench.rounds import Spread, in_turns
from chatui.engines.bench.shapes import random_model
from chatui.engines.bench.speed import Workload, measure_speed
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.loader import load
from support.gguf_files import convert_case, write_gguf
from support.programs import require_programs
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


def test_int4_also_meets_a_file_that_was_made_with_an_importance_matrix(chatui, tmp_path):
    pytest.importorskip("llama_cpp", reason="llama-cpp-python takes minutes to compile, so it is an optional extra")
    save_tiny_model(tmp_path / "wide", hidden_size=256, intermediate_size=256, max_position_embeddings=1024)
    flags = "--quant", "int4", "--against", "llama.cpp", "--quality", "--json"
    quality = json.loads(chatui("bench", tmp_path / "wide", *BRIEF, *flags))["quality"]
    assert 0 < quality["llama.cpp Q4_K_S, imatrix"]["mean_kl"] < quality["llama.cpp Q4_0"]["mean_kl"]


def test_a_llama_bench_program_is_a_peer_at_each_of_its_settings(chatui, tmp_path):
    require_programs("llama-bench")
    file = write_gguf(tmp_path / "a model.gguf", *convert_case(tmp_path, "llama")[1:])
    flags = "--against", shutil.which("llama-bench"), "--depth", 0, "--depth", 30, "--threads", 1, "--json"
    speeds = json.loads(chatui("bench", file, *BRIEF, *flags))["speeds"]
    assert len(speeds) == 3
    for speed in speeds:
        assert list(speed["tokens_per_s"]) == ["chatui", "llama-bench -fa 0", "llama-bench -fa 1"]
        ours, *peers = (rate["median"] for rate in speed["tokens_per_s"].values())
        assert speed["ratios"]["llama-bench"]["median"] == pytest.approx(ours / max(peers))


FORK = """#!/bin/sh
case "$*" in
  --help) echo "-p, --n-prompt <n>  -fa, --flash-attn <0|1>  -rtr, --run-time-repack <0|1>  -gp <pp,tg>";;
  *broken*) echo "error: failed to load model" >&2; exit 1;;
  *"-fa 1 -rtr 1"*"-gp 30,4"*) echo '[{"samples_ts": [1, 40]}]';;
  *"-fa 1 -rtr 0"*) echo '[{"samples_ts": [1, 30]}]';;
  *"-fa 1"*) echo '[{"samples_ts": [1, 20]}]';;
  *) echo '[{"samples_ts": [1, 10]}]';;
esac
"""


def test_a_fork_runs_at_its_best_setting_for_each_test_and_its_faults_are_told(chatui, model, tmp_path):
    program = tmp_path / "llama-bench"
    program.write_text(FORK)
    program.chmod(0o755)
    for name in ("good.gguf", "broken.gguf"):
        (tmp_path / name).touch()
    flags = *BRIEF, "--against", program, "--depth", 30, "--json", "--gguf"
    speeds = json.loads(chatui("bench", model, *flags, tmp_path / "good.gguf"))["speeds"]
    rates = [{name: rate["median"] for name, rate in list(speed["tokens_per_s"].items())[1:]} for speed in speeds]
    assert rates[0] == pytest.approx({"llama-bench -fa 1 -rtr 0": 30, "llama-bench -fa 1 -rtr 1": 20})
    assert rates[1] == pytest.approx({"llama-bench -fa 1 -rtr 0": 30, "llama-bench -fa 1 -rtr 1": 40})
    assert "failed to load model" in chatui("bench", model, *flags, tmp_path / "broken.gguf", status=1)
    assert "Cannot run vllm" in chatui("bench", model, "--against", "vllm", status=2)
    assert "is not llama-bench" in chatui("bench", model, "--against", shutil.which("true"), status=2)


def test_more_threads_get_more_tasks_in_the_model(chatui):
    flags = "--random-weights", "smollm2-135m", "--model-threads", 2, "--model-threads", 64, "--json"
    few, _, many, prompt = json.loads(chatui("bench", *BRIEF, *flags))["modelled_threads"]
    assert (few["threads"], few["tokens"], many["threads"], many["tokens"]) == (2, 1, 64, 1)
    assert many["tasks"] > 2 * few["tasks"] and prompt["tasks"] > 64 * prompt["barriers"]


def test_llama_cpp_decodes_separate_sequences_at_every_setting(chatui, model, tmp_path):
    pytest.importorskip("llama_cpp", reason="llama-cpp-python takes minutes to compile, so it is an optional extra")
    report = json.loads(chatui("bench", model, *BRIEF, "--against", "llama.cpp", "--parallel", 3, "--json"))
    _, ours, *peers = (rate["median"] for rate in report["parallel"][0]["tokens_per_s"].values())
    assert len(peers) == 4
    assert report["parallel"][0]["ratios"]["llama.cpp"]["median"] == pytest.approx(ours / max(peers))

    with load(str(model), LoadOptions(device="cpu")) as loaded:
        peer = LlamaCppModel(*peer_file(model, "none", tmp_path, Monitor()), loaded.info)
    prefixes = [[5, 6, 7], [8, 9, 10]]
    singles = [LlamaCppEngine(peer, 16) for _ in prefixes]  # Their logits are freed with them.
    alone = [engine.feed([*prefix, 11], "last")[0] for engine, prefix in zip(singles, prefixes, strict=True)]
    for engine in llama_cpp_parallel_contenders(peer, 16, 2):
        engine.tokens_per_s(prefixes, 3)
        engine.hold(prefixes)
        np.testing.assert_allclose(engine.step([11, 11], 3), alone, atol=0.02 * np.std(alone))


def test_several_sequences_are_timed_beside_one(chatui, model):
    report = json.loads(chatui("bench", model, *BRIEF, "--parallel", 3, "--depth", 0, "--depth", 140, "--json"))
    assert [(speed["sequences"], speed["depth"]) for speed in report["parallel"]] == [(3, 0), (3, 140)]
    for speed in report["parallel"]:
        alone, together = (rate["median"] for rate in speed["tokens_per_s"].values())
        assert speed["ratios"]["one sequence"]["median"] == pytest.approx(together / alone)


@pytest.mark.parametrize("sequences", [1, 4])
def test_only_whole_decode_steps_count_towards_the_total(monkeypatch, sequences):
    with random_model("tiny", LoadOptions(device="cpu"), None, Monitor()) as model:
        rows, step = [], model.engine.step
        monkeypatch.setattr(model.engine, "step", lambda feeds: rows.append(len(feeds)) or step(feeds))
        monkeypatch.setattr(parallel, "time", SimpleNamespace(perf_counter=lambda: len(rows)))  # A step is a second.
        prefixes = [[number + 1] * 300 for number in range(sequences)]
        assert parallel.ModelContender(model).tokens_per_s(prefixes, 10) == sequences
        assert rows[-11:] == [sequences] * 11


def test_the_int8_cache_is_compared_with_the_float_cache(chatui, model):
    flags = "--kv-cache", "int8", "--depth", 200, "--quant", "none", "--no-bf16"
    report = json.loads(chatui("bench", model, *BRIEF, *flags, "--json"))
    assert report["engine"]["kv_cache"] == "int8" and set(report["speeds"][1]["ratios"]) == {"float-cache"}
    config = json.loads((model / "config.json").read_text())
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    heads_in_two_pages = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * 256
    assert report["cache_bytes"] == {
        "tokens": 204,
        "int8_bytes": heads_in_two_pages * (head_size + 4),
        "float_bytes": heads_in_two_pages * head_size * 4,
    }
    quality = report["cache_quality"]
    assert (quality["depth"], quality["int8_cache"]["tokens"]) == (2048, 1024)
    assert quality["float_cache"]["mean_kl"] == 0 and 0 < quality["added_kl"] < 0.002


def test_a_shape_takes_both_comparisons(chatui):
    text = chatui("bench", "--random-weights", "tiny", *BRIEF, "--kv-cache", "int8", "--parallel", 2)
    assert "at depth 8,192 in each of 2 sequences" in text and "chatui / one sequence" in text
    assert "chatui / float-cache" in text and "KV cache of 8,196 tokens" in text


def test_random_weights_print_a_table(chatui):
    text = chatui("bench", "--random-weights", "tiny", "--layout", "lut2", *BRIEF)
    assert "quant lut2" in text and "Prefill of 20 tokens" in text and "Decode of 4 tokens" in text


def test_wrong_calls_are_explained(chatui, model):
    assert "Name a MODEL" in chatui("bench", status=2)
    assert "need a real model" in chatui("bench", "--random-weights", "tiny", "--quality", status=2)
    assert "Raise --context" in chatui("bench", "--random-weights", "tiny", "--depth", 9000, status=1)
    assert "measure the native engine" in chatui("bench", model, "--engine", "transformers", "--parallel", 2, status=1)


def test_rivals_take_turns_in_alternating_order():
    calls = []
    samples = in_turns("", {name: lambda name=name: calls.append(name) or len(calls) for name in "ab"}, 3, Monitor())
    assert samples == {"a": [1, 4, 5], "b": [2, 3, 6]}
    assert Spread.of_ratios([2, 30, 8], [1, 10, 1]) == Spread(3, 2, 8)


def test_a_peer_is_met_at_its_best_settings(model):
    class Peer:
        def __init__(self, name, prefill_s, decode_s):
            self.name, self.time_prefill, self.time_decode = name, lambda _: prefill_s, lambda *_: decode_s

        def warm_up(self):
            pass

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
    profiles = sum(path.stat().st_size for path in (cache / "profiles").iterdir())
    assert chatui("cache", "clear") == f"Freed {(5000 + profiles) / 1000:.0f} kB.\n"
    assert json.loads(chatui("cache", "--json")) == [] and (cache / "notes.txt").exists()
