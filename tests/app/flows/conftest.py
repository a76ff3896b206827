import pytest

from chatui.app.tui.picker import model_info
from support.mock_hub import serving_hub
from support.model_files import model_files, write_files


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    """As if over SSH, so that no test touches the clipboard of whoever runs it."""
    monkeypatch.setenv("SSH_CONNECTION", "test")
    for name in ("SSH_TTY", "TMUX", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def other_model(tmp_path, monkeypatch):
    """A model's folder for the picker, which meets only a stand-in hub."""
    monkeypatch.setattr(model_info, "with_bandwidth", lambda machine, *_, **__: machine)
    with serving_hub(tmp_path, monkeypatch):
        yield str(write_files(tmp_path.resolve() / "second", model_files()))
