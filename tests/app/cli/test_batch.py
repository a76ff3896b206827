"""`chatui run --batch`, on a scripted model that batches."""

import json
import os
import signal
import sys
import tracemalloc

import pytest

from chatui.app.cli import batch, batch_file, batch_line, main, reporter
from chatui.engines import loader
from support.scripted import scripted_model


@pytest.fixture
def run(monkeypatch, capfd, tmp_path):
    """Runs a batch of lines, or of bytes, and returns (exit status, results, stderr)."""

    def call(content, *flags, scripts=("Hello",), path=None, **details):
        def load(name, options, monitor):
            call.model = scripted_model(*scripts, name=name, **{"parallel": 4} | details)
            return call.model

        if isinstance(content, list):
            content = "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in content).encode()
        (tmp_path / "batch").write_bytes(content)
        monkeypatch.setattr(loader, "load", load)
        with pytest.raises(SystemExit) as exited:
            main(["run", "m", "--batch", str(tmp_path / "batch") if path is None else path, *flags])
        out, err = capfd.readouterr()
        return exited.value.code, [json.loads(line) for line in out.splitlines()], err

    call.model = None
    return call


def prompts(results):
    return [bytes(result["prompt_token_ids"]).decode() for result in results]


def test_replies_run_together_and_are_written_in_the_file_s_order(run):
    status, results, err = run(["a", "", {"id": "x", "prompt": "b"}, "c"], "--raw", scripts=("longest", "s", "mid"))
    assert status == 0
    assert [(one["line"], one.get("id"), one["text"]) for one in results] == [
        (1, None, "longest"),
        (3, "x", "s"),
        (4, None, "mid"),
    ]
    assert max(map(len, run.model.engine.steps)) == 3
    assert err.startswith("3 of 3 done; 11 tokens")


def test_a_result_has_the_fields_of_json(run, capfd):
    _, (result,), _ = run([{"prompt": "hi", "top_logprobs": 2}], "--seed", "3")
    with pytest.raises(SystemExit), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdin", None)
        main(["run", "m", "-p", "hi", "--json", "--seed", "3", "--top-logprobs", "2"])
    alone = json.loads(capfd.readouterr().out)
    assert result.pop("timings").keys() == alone.pop("timings").keys()
    assert result == {"line": 1} | alone


def test_a_line_s_settings_beat_the_flags(run):
    messages = [{"role": "system", "content": "M"}, {"role": "user", "content": "d"}]
    lines = [
        "a",
        {"prompt": "b", "system": "T", "max_tokens": 4, "seed": 7},
        {"prompt": "c", "system": "", "stop": "e", "max_tokens": None},
        {"messages": messages},
        {"messages": messages[1:]},
    ]
    _, results, _ = run(lines, "--raw", "--system", "S", "--max-tokens", "3", "--seed", "1")
    assert prompts(results) == ["S\n\na", "T\n\nb", "c", "M\n\nd", "S\n\nd"]
    assert [(one["text"], one["seed"]) for one in results] == [("Hel", 1), ("Hell", 7), ("H", 1), *[("Hel", 1)] * 2]


def test_a_shared_start_is_counted_as_cached(run):
    _, results, _ = run(["a", "b"], "--system", "Be brief. " * 40, parallel=2)
    assert results[0]["cached_tokens"] == 0 and results[1]["cached_tokens"] >= 256


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a"', "not valid JSON (Expecting ',' delimiter: column 15)"),
        pytest.param('{"prompt": ' + "[" * 100_000, "not valid JSON", id="nested"),
        ({"promt": "a"}, "Did you mean 'prompt'?"),
        ({"prompt": "a", "temperature": 9}, "temperature must be a number from 0 to 5"),
        ({"prompt": "a", "raw": "no"}, "raw must be true or false"),
        ({"prompt": "a", "quant": "int4"}, "command line"),
        ({"prompt": "a", "id": [1]}, "id must be"),
        ({"prompt": 5}, "prompt must be text"),
        ({"prompt": ""}, "nothing to answer"),
        ({"messages": []}, "nothing to answer"),
        ({"messages": "a"}, "must be a list"),
        ({"messages": [{"role": "cat", "content": "a"}]}, "role must be"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "UTF-8"),
        ({"messages": [{"role": "system", "content": "a"}], "system": "b"}, "both system and"),
        ({"messages": [], "prompt": "a"}, "either prompt or messages"),
        pytest.param("x" * 5000, "too long", id="beyond the context"),
    ],
)
def test_a_bad_line_fails_alone_and_in_its_place(run, line, cause):
    status, (first, bad, last), err = run(["a", line, "b"])
    assert (status, first["text"], last["text"]) == (1, "Hello", "Hello")
    assert bad.keys() == {"line", "error"} and bad["line"] == 2 and cause in bad["error"]
    assert f"line 2: {bad['error']}" in err and "2 of 3 done, 1 failed" in err


def test_a_failed_line_keeps_its_id(run):
    assert run([{"id": 0, "prompt": "a", "top_p": 2}])[1][0]["id"] == 0


def test_a_line_that_is_too_long_or_not_utf_8_fails_alone(run, monkeypatch):
    monkeypatch.setattr(batch_file, "_BLOCK_BYTES", 7)
    for module in (batch_file, batch_line):
        monkeypatch.setattr(module, "MAX_LINE_CHARACTERS", 20)
    _, (long, odd, last), _ = run(b"x" * 100 + b"\ncaf\xe9\nb", "--raw")
    assert "more than 20" in long["error"] and "not UTF-8 text (see column 4)" in odd["error"]
    assert (last["line"], prompts([last])) == (3, ["b"])


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(run, monkeypatch, encoding, end):
    monkeypatch.setattr(batch_file, "_BLOCK_BYTES", 5)  # Splits characters and line ends.
    _, results, _ = run(end.join(["aé\u2028猫", " ", '\ufeff {"prompt": "🙂"}']).encode(encoding), "--raw")
    assert prompts(results) == ["aé\u2028猫", "🙂"]
    assert [one["line"] for one in results] == [1, 3]


@pytest.mark.parametrize(
    ("content", "flags", "path", "status", "cause"),
    [
        (b"a", (), "missing", 1, "Cannot read missing: No such file"),
        (b"a", (), ".", 1, "Is a directory"),
        (b"", (), None, 1, "is empty"),
        (b"\x7fELF\x02\0\0", (), None, 1, "is binary"),
        (b'[\n  {"prompt": "a"}\n]', (), None, 1, "one JSON document"),
        (b'{\n  "prompt": "a"\n}', (), None, 1, "one JSON document"),
        ("a\nb".encode("utf-16")[:-1], (), None, 1, "not valid utf-16"),
        (b"a", ("-p", "b"), None, 2, "neither -p nor --save"),
        (b"a", ("--save",), None, 2, "neither -p nor --save"),
    ],
)
def test_what_cannot_work_is_refused_before_the_load(run, content, flags, path, status, cause):
    outcome = run(content, *flags, path=path)
    assert outcome[:2] == (status, []) and cause in outcome[2]
    assert run.model is None


def test_a_pipe_s_next_line_may_wait_for_the_last_result(run, monkeypatch):
    reading, writing = os.pipe()
    later, real_print = [b"b\n", b"c\n"], batch.ReplyOutput.print

    def print_and_ask_more(output, text):
        real_print(output, text)
        os.write(writing, later.pop(0)) if later else os.close(writing)

    os.write(writing, b"a\n")
    monkeypatch.setattr(batch.ReplyOutput, "print", print_and_ask_more)
    with os.fdopen(reading) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        status, results, err = run(b"", "--raw", path="-")
    assert (status, prompts(results)) == (0, ["a", "b", "c"])
    assert err.startswith("3 done")


def test_a_pipe_s_late_line_joins_the_running_reply(run, monkeypatch):
    reading, writing = os.pipe()

    def send_more_meanwhile():
        yield "so far"
        os.write(writing, b"b\n")
        os.close(writing)
        yield " and much more"

    os.write(writing, b"a\n")
    with os.fdopen(reading) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        status, results, _ = run(b"", "--raw", path="-", scripts=(send_more_meanwhile(), "ok"))
    assert (status, prompts(results)) == (0, ["a", "b"])
    assert max(map(len, run.model.engine.steps)) == 2


def interrupted(by):
    yield "so far"
    by()
    yield "never"


def test_ctrl_c_writes_all_that_was_begun(run):
    scripts = interrupted(lambda: signal.raise_signal(signal.SIGINT)), "ok", "x" * 99
    status, results, err = run(list("abcdefgh"), scripts=scripts, parallel=2)
    assert status == 130
    assert [(one["line"], one["finish_reason"]) for one in results] == [(1, "cancelled"), (2, "stop"), (3, "cancelled")]
    assert results[0]["text"].startswith("so far") and "1 of 8 done, 2 cancelled" in err


def test_a_crash_keeps_the_results_that_waited_for_an_earlier_line(run):
    status, results, err = run(["a", "b"], scripts=(["so far", KeyError("odd")], "ok"))
    assert (status, results[-1]["line"], results[-1]["text"]) == (1, 2, "ok")
    assert "KeyError" in err


def test_a_closed_pipe_stops_the_batch(run, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        status, _, err = run(["a"] * 100)
    assert (status, err.count("\n")) == (1, 1)
    assert len(run.model.engine.steps) < 20


def test_reading_pauses_behind_a_slow_line(run, monkeypatch):
    monkeypatch.setattr(batch, "MAX_UNWRITTEN", 5)
    _, results, _ = run(list("abcdefghij"), "--raw", scripts=("x" * 50, "y"))
    assert prompts(results) == list("abcdefghij")
    steps = run.model.engine.steps
    assert next(number for number, feeds in enumerate(steps) if list(b"f") in feeds) >= 50


def test_a_large_file_is_never_in_memory(tmp_path):
    (tmp_path / "large").write_bytes((b"x" * 999 + b"\n") * 20_000)
    tracemalloc.start()
    file = batch_file.BatchFile(str(tmp_path / "large"))
    count = sum(1 for _ in file.lines())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    file.close()
    assert count == file.count == 20_000 and peak < 1_000_000


def test_a_log_file_gets_progress_too(run, monkeypatch):
    monkeypatch.setattr(reporter, "_LOGGED_STATUS_S", 0)
    assert "1 of 2 done" in run(["a", "b"])[2]
