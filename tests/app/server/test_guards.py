"""Who is let in, what a request cannot do, and the limits."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from chatui.app.server import limits
from chatui.app.server.access import Access
from chatui.app.server.errors import ApiError
from chatui.app.server.listener import Listener
from chatui.engines import ChatuiError, LoadOptions, load
from chatui.engines.sources.catalogue.folders import add_folder
from support.families import save_case
from support.mock_hub import serving_hub
from support.pictures import picture_bytes
from support.scripted import scripted_model
from support.serving import HI, serving, wait_until


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        yield hub


def raw(server, data):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(data)
    return connection


def posting(body):
    data = json.dumps({"messages": HI} | body).encode()
    return b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)


@pytest.fixture
def local_models(tmp_path):
    save_case(tmp_path / "models" / "a", "llama")
    for name in "bcd":
        shutil.copytree(tmp_path / "models" / "a", tmp_path / "models" / name)
    add_folder(tmp_path / "models")
    return tmp_path / "models"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.org", "localhost.example.org"])
def test_any_address_but_loopback_needs_a_key(host, monkeypatch):
    with pytest.raises(ChatuiError, match="needs a key"):
        Access.of({"host": host})
    monkeypatch.setenv("KEY", " ")
    with pytest.raises(ChatuiError, match="empty or not set"):
        Access.of({"host": host, "key_env": "KEY"})
    monkeypatch.setenv("KEY", "s3cret")
    access = Access.of({"host": host, "key_env": "KEY"})
    access.check_sender({"host": "192.0.2.7:8470"})
    with pytest.raises(ApiError, match="--allow-host"):
        access.check_sender({"host": "evil.example"})
    assert "s3cret" not in repr(access)


def test_the_key_is_taken_in_either_header_and_needed_for_all_but_health(monkeypatch):
    monkeypatch.setenv("KEY", "s3cret")
    with serving("ok", settings={"key_env": "KEY"}) as server:
        for headers in ({}, {"authorization": "Bearer s3cre"}, {"x-api-key": b"\xff"}, {"authorization": "s3cret"}):
            assert server.post(headers=headers).status_code == 401
        assert server.post("messages").json()["error"]["type"] == "authentication_error"
        assert [server.http.get(path).status_code for path in ("/v1/models", "/x", "/health")] == [401, 401, 200]
        assert not server.exchanges
        for headers in ({"authorization": "Bearer s3cret"}, {"x-api-key": "s3cret"}):
            assert server.post(headers=headers).is_success


def test_a_foreign_host_or_origin_is_refused_unless_allowed():
    settings = {"allow_origin": ["HTTPS://App.example:443/chat"], "allow_host": ["proxy.example"]}
    with serving("ok", settings=settings) as server:
        for host in ("evil.example", "localhost.evil.example", "192.0.2.1", "[", ""):
            assert server.post(headers={"host": host}).status_code == 403
        for origin in ("https://evil.example", "null", "http://localhost:3000", "http://app.example"):
            answer = server.post(headers={"origin": origin})
            assert answer.status_code == 403 and "access-control-allow-origin" not in answer.headers
        assert not server.exchanges
        for host in ("localhost:1", "[::1]:8470", "Proxy.example"):
            assert server.post(headers={"host": host}).is_success
        page = {"origin": "https://app.example"}
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
        for answer in (server.http.options("/v1/messages", headers=page | asking), server.post(headers=page)):
            assert answer.is_success and answer.headers["access-control-allow-origin"] == page["origin"]


def test_a_busy_port_is_named():
    with serving() as server, pytest.raises(ChatuiError, match=f"port {server.port}: Address already in use"):
        Listener(Access.of({"port": server.port}))


def test_a_request_names_no_path_and_fetches_nothing(local_models, hub, tmp_path):
    hub.repos["org/tiny"] = {path.name: path.read_bytes() for path in (local_models / "a").iterdir()}
    (tmp_path / "p.png").write_bytes(picture_bytes())
    (local_models / "c" / "tokenizer.json").unlink()
    config = json.loads((local_models / "c" / "config.json").read_text())
    (local_models / "c" / "config.json").write_text(json.dumps(config | {"_name_or_path": "org/tiny"}))
    with serving(loader=load, preload=None) as server:
        listed = server.http.get("/v1/models")
        assert [one["id"] for one in listed.json()["data"]] == [*"abcd"] and str(tmp_path) not in listed.text
        for name in ("org/tiny", str(local_models / "a"), "../models/a", f"{server.url}/v1", ""):
            assert server.post(model=name).json()["error"]["code"] == "model_not_found"
        assert "`chatui pull org/tiny`" in server.post(model="c").json()["error"]["message"]
        for url in (f"{server.url}/health", f"file://{tmp_path}/p.png", str(tmp_path / "p.png")):
            turns = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
            assert "fetches no URL" in server.post(model="a", messages=turns).text
        schema = {"type": "json_schema", "schema": {"$ref": f"{server.url}/health"}}
        assert "cannot be enforced" in server.post(model="a", response_format=schema).text
        assert server.post(model="a", max_tokens=1, template=str(tmp_path / "p.png")).is_success
        assert server.request.template is None and hub.requests == []


def test_only_the_named_model_gets_the_flags_that_run_code(local_models):
    seen = {}

    def loader(name, options, monitor):
        seen[name.rpartition("/")[2]] = options.code, options.trust_remote_code, options.quant, monitor.may_download
        return scripted_model("ok", name=name)

    with serving(loader=loader, options=LoadOptions(code="m.py", trust_remote_code=True, quant="int8")) as server:
        assert server.post(model="a").is_success
    assert seen == {"scripted": ("m.py", True, "int8", True), "a": (None, False, "int8", False)}


def test_models_load_on_demand_and_the_least_used_makes_room(local_models, monkeypatch):
    with serving("ok", preload=None) as server, ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda _: server.post(model="a").is_success, range(4))) and len(server.loaded) == 1
        for name in "bcad":
            assert server.post(model=name).json()["model"] == name
        assert [model.engine.closed for model in server.loaded] == [False, True, False, False]
        monkeypatch.setattr("chatui.engines.planning.machine.available_memory", lambda: 1000)
        server.post(model="b")
        assert [model.engine.closed for model in server.loaded] == [True] * 4 + [False]


def test_a_busy_model_ends_its_requests_before_it_makes_room(local_models, monkeypatch):
    monkeypatch.setattr(limits, "LOADED_MODELS", 1)
    with serving("ok", gated=True) as server, ThreadPoolExecutor(2) as threads:
        first = threads.submit(server.post)
        wait_until(lambda: server.exchanges and server.exchanges[0].has_started)
        second = threads.submit(server.post, model="a")
        wait_until(lambda: len(server.exchanges) == 2 and server.exchanges[1].model_name)
        server.loaded[0].engine.allow_all()
        assert first.result().json()["choices"][0]["message"]["content"] == "ok"
        wait_until(lambda: len(server.loaded) == 2)
        server.model.engine.allow_all()
        assert second.result().is_success and server.loaded[0].engine.closed


def test_an_idle_model_is_freed_and_comes_back():
    with serving("ok", settings={"idle_minutes": 0.002}) as server:
        wait_until(lambda: server.model.engine.closed)
        assert server.post().is_success and len(server.loaded) == 2


def test_huge_deep_and_malformed_bodies_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 300_000)
    with serving("ok") as server:
        for body, status, cause in (
            (b" " * 300_001, 413, "larger than"),
            (iter([b" " * 200_000] * 2), 413, "larger than"),
            (b'{"a":' + b"[" * 70 + b"]" * 70 + b"}", 400, "nested"),
            (b'{"a":' + b"[" * 200_000, 400, "nested"),
            *((body, 400, "JSON object") for body in (b"", b"[]", b"{", b'{"a": "\xff"}', b'{"a": "\\ud800"}')),
        ):
            answer = server.http.post("/v1/chat/completions", content=body)
            assert answer.status_code == status and cause in answer.text
        assert [server.http.get(path).status_code for path in ("/v1/messages", "/v1/embeddings")] == [405, 404]
        assert server.post().is_success


def test_a_full_queue_says_when_to_come_back_and_a_client_that_leaves_frees_its_place(monkeypatch):
    monkeypatch.setattr(limits, "REQUESTS", 2)
    with serving("x" * 500, gated=True) as server:
        clients = [raw(server, posting({"stream": stream})) for stream in (True, False)]
        wait_until(lambda: sum(len(one.choices) for one in server.exchanges) == 2)
        refused = server.post()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "5")
        for client in clients:
            client.close()
        wait_until(lambda: all(one.is_over for one in server.exchanges))
        server.model.engine.allow_all()
        assert server.post(max_tokens=2).is_success and len(server.model.engine.feeds) <= 3


def test_slow_clients_are_dropped(monkeypatch):
    monkeypatch.setattr(limits, "SLOW_CLIENT_S", 1)
    with serving("x" * 3000, parallel=8) as server:
        silent, in_headers, in_body = (raw(server, start) for start in (b"", b"POST /v1/mes", posting({})[:-3]))
        with silent, in_headers, in_body:
            assert (silent.recv(99), in_headers.recv(99)) == (b"", b"") and b" 408 " in in_body.recv(99)
        with raw(server, posting({"stream": True, "n": 64})):  # It never reads.
            wait_until(lambda: server.exchanges and server.exchanges[0].is_over)
            assert not server.exchanges[0].is_complete


def test_stopping_tells_the_clients_that_wait():
    with serving("ok", gated=True) as server, ThreadPoolExecutor(1) as threads:
        events = server.events()
        next(events)
        waiting = threads.submit(server.post)
        wait_until(lambda: len(server.exchanges) == 2)
        server.stop()
        assert list(events)[-1]["error"]["code"] == "server_stopped" and waiting.result().status_code == 503


def test_an_unexpected_error_is_logged_without_its_text(caplog):
    with serving([ValueError("my" + " secret")]) as server:
        answer = server.post()
    assert answer.status_code == 500 and "ValueError" in caplog.text and "my secret" not in caplog.text + answer.text
