"""A stand-in for the Hugging Face Hub on loopback, for the real huggingface_hub client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    """`repos` maps an id to {file name: bytes}. Ids in `gated` refuse downloads; files in `cut` break off."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.gated, self.cut = {}, set(), set()
        self.lists_sizes = True
        self.requests, self.downloads = [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        repo, _, name = path.removeprefix("/api/models").strip("/").partition("/resolve/main/")
        if repo not in hub.repos:
            self._send(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif not name:
            files = [
                {"rfilename": name, "size": len(data) if hub.lists_sizes else None}
                for name, data in hub.repos[repo].items()
            ]
            self._send(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": files}).encode(), {})
        elif repo in hub.gated:
            self._send(403 if self.headers["Authorization"] else 401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            data = hub.repos[repo][name]
            hub.downloads += [name] * (self.command == "GET")
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(name.encode() + data).hexdigest()}"'}
            self._send(200, data, headers, sent=0 if name in hub.cut else None)

    do_HEAD = do_GET

    def _send(self, status, body, headers, sent=None):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass
