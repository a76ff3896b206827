"""chatui's server on loopback: in this process over scripted models, or as the real command."""

import json
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import anthropic
import httpx2
import openai

from chatui.app.config import LayeredSettings
from chatui.app.server.access import Access
from chatui.app.server.listener import Listener
from chatui.app.server.model_pool import ModelPool
from chatui.app.server.service import Service
from chatui.engines import LoadOptions
from support.scripted import scripted_model

HI = [{"role": "user", "content": "hi"}]


class Server:
    top_logprobs = 0

    def __init__(self, url, key="none"):
        self.url, self.exchanges, self.told, self.loaded = url, [], [], []
        self.port = int(url.rpartition(":")[2])
        self.http = httpx2.Client(base_url=url, timeout=120, trust_env=False)
        settings = {"api_key": key, "max_retries": 0, "http_client": self.http, "timeout": 120}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **settings)
        self.anthropic = anthropic.Anthropic(base_url=url, **settings)

    def began(self, exchange):
        self.exchanges.append(exchange)

    def ended(self, exchange):
        self.told += exchange.notices

    @property
    def model(self):
        return self.loaded[-1]

    @property
    def request(self):
        """The inner request of the latest exchange."""
        return self.exchanges[-1].choices[0].request

    def post(self, route="chat/completions", headers=None, **body):
        return self.http.post(f"/v1/{route}", json={"messages": HI} | body, headers=headers)

    def events(self, route="chat/completions", **body):
        with self.http.stream("POST", f"/v1/{route}", json={"messages": HI, "stream": True} | body) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line[6:])

    def close(self):
        self.http.close()


@contextmanager
def serving(*scripts, settings=None, loader=None, preload="scripted", options=None, **details):
    settings = {"port": 0} | (settings or {})
    with closing(Listener(Access.of(settings))) as listener, closing(Server(listener.url)) as server:

        def load(name, options, monitor):
            server.loaded.append(
                loader(name, options, monitor) if loader else scripted_model(*scripts, name=name, **details)
            )
            return server.model

        pool = ModelPool(options or LoadOptions(device="cpu"), settings.get("idle_minutes"), server.told.append, load)
        if preload:
            pool.preload(preload, print)
        listener.start(Service(pool, LayeredSettings(settings), server), pool.start_timers)
        server.stop = listener.close
        try:
            yield server
        finally:
            listener.close()
            for model in server.loaded:
                getattr(model.engine, "allow_all", tuple)()
            assert pool.close()


@contextmanager
def serve_command(*arguments, log, key="none", env=None):
    """Its stderr goes to the file `log`."""
    command = [sys.executable, "-P", "-c", "from chatui.app.cli import main; main()", "serve", "--port", "0"]
    with log.open("w") as errors:
        process = subprocess.Popen(
            [*command, *map(str, arguments)], stdout=subprocess.PIPE, stderr=errors, text=True, env=env
        )
    try:
        found = re.search(r"http://[\d.]+:\d+", first := process.stdout.readline())
        assert found, log.read_text()
        with closing(Server(found[0], key)) as server:
            server.process, server.first_line = process, first
            yield server
    finally:
        process.kill()
        process.communicate()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
