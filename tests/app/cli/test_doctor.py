import json
import sys
from pathlib import Path

import pytest

from chatui.app.cli import doctor_report, main
from chatui.engines.core.progress import Monitor
from chatui.engines.hardware import cuda, llama_cpp_gpu
from chatui.kernels.cpu import instruction_sets
from chatui.kernels.cpu.ops import CpuOps
from support.gpus import fake_gpu, install_broken_llama_cpp


def doctor(capfd, *arguments):
    with pytest.raises(SystemExit) as exited:
        main(["doctor", *arguments])
    return exited.value.code, *capfd.readouterr()


def test_the_report_names_devices_versions_and_folders(capfd, chatui_home, monkeypatch):
    monkeypatch.setattr(cuda, "visible_gpus", lambda: [fake_gpu(0, 11.5)])
    monkeypatch.setattr(cuda, "torch_cuda_version", lambda: None)
    status, out, _ = doctor(capfd)
    assert status == 0
    for text in ("GPU 0, sm_89, 11.5 GB free of 80.0 GB", instruction_sets()[0], str(chatui_home), "without CUDA"):
        assert text in out
    assert json.loads(doctor(capfd, "--json")[1])["versions"]["chatui"]


def test_the_report_names_llama_cpp_s_gpu_or_what_it_lacks(capfd, monkeypatch, tmp_path):
    install_broken_llama_cpp(monkeypatch, tmp_path / "packages")
    assert "libvulkan.so.1 is missing" in doctor(capfd)[1]
    monkeypatch.setattr(llama_cpp_gpu, "why_unusable", lambda: "")
    monkeypatch.setattr(llama_cpp_gpu, "_devices", lambda: [(1, "Vulkan0", 2**31), (0, "CPU", 2**34)])
    out = doctor(capfd)[1]
    assert "Vulkan0, for GGUF files" in out and "none found" not in out


def test_a_broken_config_and_a_blocked_folder_are_reported(capfd, chatui_home):
    chatui_home.mkdir()
    (chatui_home / "config.toml").write_text("temperature = = 1")
    (chatui_home / "cache").write_text("a file")
    status, out, _ = doctor(capfd, "--json")
    blocked, broken = json.loads(out)["problems"][0], json.loads(out)["problems"][-1]
    assert status == 0 and "cache folder cannot be written" in blocked and "config.toml" in broken


def test_the_check_passes_on_the_cpu(capfd):
    status, out, _ = doctor(capfd, "--check", "--device", "cpu", "--json")
    (check,) = json.loads(out)["checks"]
    assert status == 0 and check["passed"] and check["kernels"] == instruction_sets()[0]
    assert {"model-dense", "model-int4"} < {outcome["name"] for outcome in check["outcomes"]}


def test_the_check_names_a_wrong_kernel_and_one_that_raises(capfd, monkeypatch):
    real_attend = CpuOps.attend
    monkeypatch.setattr(
        CpuOps, "attend", lambda ops, out, x, kv, scale, *more: real_attend(ops, out, x, kv, 2 * scale, *more)
    )
    monkeypatch.setattr(CpuOps, "convolve", lambda *arguments: 1 / 0)
    status, out, err = doctor(capfd, "--check", "--device", "cpu")
    failed = {line.split()[1].split("-")[0] for line in out.splitlines() if "FAILED" in line}
    attending = {
        "attend",
        "attend_bidirectionally",
        "attend_past_a_window",
        "attend_int8",
        "attend_with_sinks_and_softcap",
        "rotate_and_attend",
        "rotate_and_attend_int8",
    }
    assert failed == {*attending, "convolve", "model"}
    assert "FAILED model-int4" in out and "division by zero" in out
    assert status == 1 and "Checks failed on cpu" in err


def test_a_device_that_is_not_there_cannot_be_checked(capfd):
    status, _, err = doctor(capfd, "--check", "--device", "cuda:99")
    assert status == 1 and "no device cuda:99" in err


def python_part(title, code):
    return doctor_report.Part(title, [sys.executable, "-c", code])


def test_the_report_checks_and_times_the_device(capfd, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor_report, "CPU_SHAPE", "tiny")
    status, out, _ = doctor(capfd, "--report", str(tmp_path / "report.md"), "--device", "cpu")
    report = (tmp_path / "report.md").read_text()
    assert status == 0 and "All 5 parts passed on cpu" in out
    assert "checks passed" in report and "chatui / best of transformers" in report
    assert report.count("Decode of 64 tokens at depth 128") == report.count("Cost of a step") == 4


def test_the_report_goes_on_past_a_crash_and_a_hang(capfd, tmp_path, monkeypatch):
    parts = [
        python_part("crash", "import os; print('before the crash', flush=True); os.abort()"),
        python_part("hang", "import time; time.sleep(600)"),
        python_part("last", f"print({str(Path.home() / 'models')!r})"),
    ]
    monkeypatch.setattr("chatui.app.cli.doctor.report_parts", lambda device, free_bytes: parts)
    monkeypatch.setattr(doctor_report, "PART_LIMIT_S", 5)
    status, _, err = doctor(capfd, "--report", str(tmp_path / "report.md"), "--device", "cpu")
    _, crash, hang, last = (tmp_path / "report.md").read_text().split("## ")
    assert status == 1 and "2 of 3 parts failed" in err
    assert "FAILED: exit status -6" in crash and "before the crash" in crash
    assert "FAILED: stopped at its time limit" in hang
    assert "Passed" in last and "~/models" in last


def test_parts_that_would_pass_the_total_limit_are_named_and_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor_report, "TOTAL_LIMIT_S", 0)
    parts = [python_part("late", "print('it ran')")]
    assert doctor_report.write_report(tmp_path / "report.md", parts, Monitor()) == parts
    report = (tmp_path / "report.md").read_text()
    assert "time ran out" in report and "it ran\n" not in report


def test_a_report_that_cannot_be_written_is_refused_before_any_work(capfd, tmp_path):
    status, _, err = doctor(capfd, "--report", str(tmp_path / "missing" / "report.md"), "--device", "cpu")
    assert status == 1 and "Give --report another path" in err


@pytest.mark.parametrize(("free_gb", "shape"), [(79, "llama-3-8b"), (23, "llama-3.2-3b"), (7.5, "llama-3.2-1b")])
def test_a_gpu_is_timed_on_a_shape_that_fits_it(free_gb, shape):
    check, matvec, *benchmarks = doctor_report.report_parts("cuda:1", free_gb * 1e9)
    assert check.title == "chatui doctor --check --device cuda:1" and matvec.title.endswith("matvec 8192 cuda:1")
    assert [f"--device cuda:1 --random-weights {shape} " in part.title for part in benchmarks] == [True] * 4
