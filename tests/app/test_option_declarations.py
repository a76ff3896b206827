"""One line in a copy of `options.py` must be all that a new option needs."""

import subprocess
import sys
from pathlib import Path

import pytest

import chatui.engines.core.options
from support.model_files import write_files

DECLARATIONS = {
    "Sampling": 'option(None, Number(1, 9, whole=True), "Sets the zest.", PanelRow("sampling", "Zest level"))',
    "LoadOptions": 'option(None, Number(1, 9, whole=True), "Sets the zest.", PanelRow("model", "Zest level"))',
}
USE_THE_COPY = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("chatui.engines.core.options", sys.argv.pop(1))
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
"""
COMMAND_LINE = "from chatui.app.cli import main; main()"
APP = """
import asyncio
from chatui.app.config import read_config
from support.app_driver import chat_app

async def main():
    async with chat_app("ok", size=(140, 60), config=read_config()) as app:
        await app.say("hi")
        await app.see("Zest level 3")
        await app.send("/set zest 10")
        await app.see("zest must be a whole number from 1 to 9")
        app.session.change_settings({"zest": 7})
        settings = app.session.settings
        print(vars(settings.sampling()) | vars(settings.load_options()))

asyncio.run(main())
"""


@pytest.mark.parametrize("holder", DECLARATIONS)
def test_one_declaration_gives_the_flag_the_key_the_check_and_the_row(holder, tmp_path, chatui_home, monkeypatch):
    source = Path(chatui.engines.core.options.__file__).read_text(encoding="utf-8")
    end = f"\n    def __post_init__(self) -> None:\n        validate_fields(self, specs_of({holder})"
    copy = tmp_path / "options.py"
    copy.write_text(source.replace(end, f"    zest: int | None = {DECLARATIONS[holder]}\n{end}"), encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))

    def output(code, *arguments):
        command = [sys.executable, "-P", "-c", USE_THE_COPY + code, copy, *arguments]
        done = subprocess.run(command, input="", capture_output=True, text=True, check=False)
        return " ".join((done.stdout + done.stderr).split())

    assert "--zest N Sets the zest." in output(COMMAND_LINE, "run", "--help")
    assert "zest must be a whole number from 1 to 9, not 10." in output(COMMAND_LINE, "run", "--zest", "10")
    write_files(chatui_home, {"config.toml": b"zest = 2.5"})
    assert "config.toml: zest must be a whole number from 1 to 9, not 2.5." in output(COMMAND_LINE, "run", "-p", "hi")
    write_files(chatui_home, {"config.toml": b"zest = 3"})
    assert "'zest': 7" in output(APP)


def test_help_does_not_wait_for_the_validator():
    code = "import atexit, sys; atexit.register(lambda: print('msgspec' in sys.modules)); " + COMMAND_LINE
    done = subprocess.run([sys.executable, "-P", "-c", code, "--help"], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("False\n")
