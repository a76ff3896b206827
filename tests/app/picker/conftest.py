import pytest

from chatui.app.tui.picker import downloads, model_info
from chatui.engines.planning.machine import Machine
from support.mock_hub import serving_hub


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """The machine has 8 GB free, and reads 30 GB a second."""
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(model_info, "this_machine", lambda _: Machine(8 * 10**9, bandwidth=3e10))
    monkeypatch.setattr(model_info, "with_bandwidth", lambda machine, *_, **__: machine)
    monkeypatch.setattr(model_info, "TYPING_PAUSE_S", 0.01)
    monkeypatch.setattr(downloads, "_REDRAW_S", 0.02)
    with serving_hub(tmp_path, monkeypatch) as hub:
        yield hub
