import json

import pytest

from chatui.app.cli import main
from chatui.engines.doctor import survey
from chatui.engines.hardware import cuda
from chatui.kernels.cpu import instruction_sets
from chatui.kernels.cpu.ops import CpuOps
from support.gpus import card


def doctor(capfd, *arguments):
    with pytest.raises(SystemExit) as exited:
        main(["doctor", *arguments])
    return exited.value.code, *capfd.readouterr()


def test_the_report_names_devices_versions_and_folders(capfd, chatui_home, monkeypatch):
    monkeypatch.setattr(cuda, "visible_cards", lambda: [card(0, 11.5)])
    monkeypatch.setattr(survey, "torch_has_cuda", lambda: False)
    status, out, _ = doctor(capfd)
    assert status == 0
    for text in ("Card 0, sm_89, 11.5 GB free of 80.0 GB", instruction_sets()[0], str(chatui_home), "without CUDA"):
        assert text in out
    assert json.loads(doctor(capfd, "--json")[1])["versions"]["chatui"]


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
        CpuOps, "attend", lambda ops, out, x, cache, scale, window=0: real_attend(ops, out, x, cache, 2 * scale, window)
    )
    monkeypatch.setattr(CpuOps, "convolve", lambda *arguments: 1 / 0)
    status, out, err = doctor(capfd, "--check", "--device", "cpu")
    failed = {line.split()[1].split("-")[0] for line in out.splitlines() if "FAILED" in line}
    assert failed == {"attend", "rotate_and_attend", "convolve", "model"}
    assert "FAILED model-int4" in out and "division by zero" in out
    assert status == 1 and "Checks failed on cpu" in err


def test_a_device_that_is_not_there_cannot_be_checked(capfd):
    status, _, err = doctor(capfd, "--check", "--device", "cuda:99")
    assert status == 1 and "no device cuda:99" in err
