"""A stand-in for the Hugging Face Hub on loopback, for the real huggingface_hub client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    """`repos` maps an id to {file name: bytes}, and `cards` to more fields of its description.

    Ids in `gated` refuse downloads. Files in `cut` break off, and those in `held` stop half way until `release` is set.
    `limits` has the headers of one 429 for a file, or under "" for a look-up.
    A `silent` hub takes connections and never answers.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.cards, self.claimed_sizes = {}, {}, {}
        self.gated, self.cut, self.held = set(), set(), set()
        self.lists_sizes = self.searches = True
        self.silent = False
        self.honours_ranges, self.drops_after, self.longest_reply, self.limits, self.sent = True, None, 10**9, {}, 0
        self.release = threading.Event()
        self.requests, self.downloads, self.queries = [], [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.release.set()
        self.shutdown()
        self.server_close()

    def describe(self, repo):
        is_gguf = any(name.endswith(".gguf") for name in self.repos[repo])
        tags = ["license:apache-2.0", "gguf" if is_gguf else "safetensors"]
        card = {"id": repo, "sha": COMMIT, "downloads": 0, "tags": tags, "pipeline_tag": "text-generation"}
        return card | {"gated": "manual" if repo in self.gated else False} | self.cards.get(repo, {})


@contextmanager
def serving_hub(folder, monkeypatch):
    """A hub that the client talks to, with no login, and `folder` as a home that holds no models."""
    from huggingface_hub import constants, file_download

    from chatui.engines.sources import ollama

    hub = MockHub()
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(folder / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hasty = SimpleNamespace(**vars(file_download.time) | {"sleep": lambda _: None})
    monkeypatch.setattr(file_download, "time", hasty)  # The client waits between its retries.
    monkeypatch.setattr("chatui.engines.sources.hub.blobs.RETRY_S", 0)
    monkeypatch.setattr(ollama, "SERVICE_FOLDER", folder / "service")
    monkeypatch.setenv("HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setenv("HOME", str(folder))
    for name in (
        "HF_TOKEN",
        "HUGGING_FACE_HUB_TOKEN",
        "OLLAMA_MODELS",
        "LMSTUDIO_HOME",
        "LLAMA_CACHE",
        "XDG_CACHE_HOME",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(folder)
    try:
        yield hub
    finally:
        hub.stop()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, address = self.server, urlsplit(self.path)
        hub.requests.append(address.path)
        repo, _, name = unquote(address.path).removeprefix("/api/models").strip("/").partition("/resolve/main/")
        if hub.silent:
            hub.release.wait()
        elif not repo:
            self._search(parse_qs(address.query)["search"][0])
        elif repo not in hub.repos:
            self._send(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif name in hub.limits and self.command == "GET":
            self._send(429, b"", hub.limits.pop(name))
        elif not name:
            files = [
                {"rfilename": name, "size": hub.claimed_sizes.get(name, len(data)) if hub.lists_sizes else None}
                for name, data in hub.repos[repo].items()
            ]
            self._send(200, json.dumps(hub.describe(repo) | {"siblings": files}).encode())
        elif repo in hub.gated:
            self._send(403 if self.headers["Authorization"] else 401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self._file(name, hub.repos[repo][name])

    do_HEAD = do_GET

    def _search(self, query):
        hub = self.server
        hub.queries.append(query)
        found = [hub.describe(repo) for repo in hub.repos if query.lower() in repo.lower()]
        found.sort(key=lambda card: -card["downloads"])
        self._send(200 if hub.searches else 403, json.dumps(found if hub.searches else {"error": "Forbidden"}).encode())

    def _file(self, name, data):
        hub = self.server
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(name.encode() + data).hexdigest()}"'}
        span = hub.honours_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if span:
            data = data[int(span[1]) : int(span[2] or len(data)) + 1]
        if self.command == "GET" and len(data) > hub.longest_reply:
            self._send(400, b"")
            return
        if span and span[1] == "0":
            self._send(206, data, headers)
            return
        hub.downloads += [name] * (self.command == "GET")
        hub.sent += len(data) * (self.command == "GET")
        half = len(data) // 2 if name in hub.held else None
        self._send(206 if span else 200, data, headers, sent=0 if name in hub.cut else half or hub.drops_after)
        if half and self.command == "GET":
            hub.release.wait()
            self._write(data[half:])

    def _send(self, status, body, headers=None, sent=None):
        self.send_response(status)
        for key, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self._write(body[:sent])

    def _write(self, data):
        with suppress(ConnectionError):
            self.wfile.write(data)

    def log_message(self, *_):
        pass
