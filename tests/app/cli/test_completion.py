import subprocess
import sysconfig

import pytest

from support.app_driver import saved_chat
from support.model_files import model_files, write_files
from support.programs import require_programs

ASK_BASH = """
eval "$(_CHATUI_COMPLETE=bash_source chatui)"
compopt() { echo "<files>"; }
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
_chatui_completion chatui
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.fixture
def tab(tmp_path, monkeypatch):
    require_programs("bash")
    write_files(tmp_path / "hub" / "models--lab--tiny" / "snapshots" / "abc", model_files())
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=":")

    def offers(line):
        return subprocess.check_output(["bash", "-c", ASK_BASH, "bash", *line.split(" ")], text=True).split()

    return offers


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("chatui ru", ["run"]),
        ("chatui la", ["lab/tiny"]),
        ("chatui --temp", ["--template", "--temperature"]),
        ("chatui lab/tiny --quant int", ["int8", "int4"]),
        ("chatui run lab", ["lab/tiny"]),
        ("chatui run ./", ["<files>"]),
        ("chatui run --device c", ["cpu", "cuda"]),
        ("chatui run --code ", ["<files>"]),
    ],
)
def test_bash_completes_commands_flags_values_and_models(tab, line, expected):
    assert tab(line) == expected


def test_bash_completes_a_chat_id(tab):
    chat = saved_chat("hello")
    assert tab("chatui export ") == [chat.id]
