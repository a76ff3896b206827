import pytest


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    """As if over SSH, so that no test touches the clipboard of whoever runs it."""
    monkeypatch.setenv("SSH_CONNECTION", "test")
    for name in ("SSH_TTY", "TMUX", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
