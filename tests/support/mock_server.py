"""A stand-in for an OpenAI-compatible server on loopback, for the faults that a real one does not make on demand."""

import json
import threading
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"
WAIT = object()
"""In a stream: send nothing more until `release` is set."""


def event(content):
    return f"data: {json.dumps(content)}\n\n".encode()


def delta(content=None, finish=None, logprobs=None, **more):
    return event({"choices": [{"delta": {"content": content, **more}, "finish_reason": finish, "logprobs": logprobs}]})


def says(*pieces):
    return [*map(delta, pieces), delta(finish="stop"), DONE]


class MockServer(ThreadingHTTPServer):
    """Each of `answers` is a stream (a list or an iterator of bytes), (status, body, headers), or a function from the
    request's body to one of those. The last one repeats.
    """

    def __init__(self, *answers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/v1"
        self.answers = list(answers) or [says("Hello", " there")]
        self.listing = (200, {"data": [{"id": "org/big", "owned_by": "vllm", "max_model_len": 4096}]})
        self.pages = {}
        self.bodies, self.keys = [], []
        self.on_request = lambda: None
        self.release, self.hung_up = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(self.server.pages.get(self.path.partition("?")[0], self.server.listing))

    def do_POST(self):
        server = self.server
        server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        answer = server.answers.pop(0) if len(server.answers) > 1 else server.answers[0]
        server.on_request()
        self._answer(answer(server.bodies[-1]) if callable(answer) else answer)

    def _answer(self, answer):
        self.server.keys.append(self.headers["Authorization"])
        status, body, *headers = answer if isinstance(answer, tuple) else (200, answer)
        self.send_response(status)
        for key, value in dict(*headers).items():
            self.send_header(key, value)
        self.end_headers()
        try:
            for piece in body if isinstance(body, list | Iterator) else [json.dumps(body).encode()]:
                if piece is WAIT:
                    self._wait()
                else:
                    self.wfile.write(piece)
        except ConnectionError:
            self.server.hung_up.set()

    def _wait(self):
        self.connection.settimeout(0.02)
        while not self.server.release.is_set():
            with suppress(TimeoutError):
                if not self.connection.recv(1):
                    self.server.hung_up.set()
                    return

    def log_message(self, *_):
        pass
