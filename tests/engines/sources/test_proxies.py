import os
import subprocess

import pytest

from chatui.app.benchmark.terminal import CHATUI
from chatui.engines.backends.remote.endpoints import Endpoint
from support.model_files import SHARDS, model_files
from support.socks_proxy import SocksProxy


@pytest.fixture(autouse=True)
def no_other_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def pull(hub, proxy):
    hub.repos["org/tiny"] = model_files()
    environment = os.environ | {"HF_ENDPOINT": hub.url, "ALL_PROXY": proxy}
    return subprocess.run([*CHATUI, "pull", "org/tiny"], env=environment, capture_output=True, text=True, check=False)


def test_a_download_goes_through_a_socks_proxy(hub):
    with SocksProxy(hub.server_port) as proxy:
        done = pull(hub, proxy.url)
    assert done.returncode == 0, done.stderr
    assert set(SHARDS) <= set(hub.downloads)
    assert proxy.connections >= len(hub.downloads)


@pytest.mark.parametrize(("scheme", "advice"), [("socks5", "Check that proxy"), ("socks4", "It must start with")])
def test_a_proxy_that_fails_is_named_without_its_password(hub, scheme, advice):
    with SocksProxy(hub.server_port) as closed:
        pass
    said = pull(hub, closed.url.replace("socks5://", f"{scheme}://me:secret@")).stderr
    assert f"through the proxy in ALL_PROXY. {advice}" in said
    assert "secret" not in said


def test_only_https_to_another_machine_goes_to_a_server_through_a_proxy(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1080")
    monkeypatch.setenv("NO_PROXY", "near.example")
    urls = ("https://far.example/v1", "http://far.example/v1", "https://localhost/v1", "https://near.example/v1")
    assert [Endpoint(url).proxy for url in urls] == ["socks5://127.0.0.1:1080", None, None, None]
