import pytest

from support.mock_hub import serving_hub


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        yield hub
