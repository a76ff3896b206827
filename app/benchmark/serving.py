"""The server's speed, measured from outside, in turns.

Usage: python -m chatui.app.benchmark.serving MODEL [--llama-server PROGRAM] [LOADING FLAGS]
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click
import httpx2

from chatui.app.benchmark.rig import Rig
from chatui.app.benchmark.terminal import CHATUI

PROMPT_WORDS, REPLY_TOKENS = 100, 128
CLIENTS = 1, 4, 8


class Timing(NamedTuple):
    text: str
    prompt_tokens: int
    sent: float
    first: float
    last: float


@contextmanager
def running(command: Sequence[str]) -> Iterator[httpx2.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        try:
            while not _is_healthy(client):
                if process.poll() is not None:
                    log.seek(0)
                    raise click.ClickException(f"The server did not start.\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield client
        finally:
            process.terminate()


def _is_healthy(client: httpx2.Client) -> bool:
    with suppress(httpx2.TransportError):
        return client.get("/health").is_success
    return False


def ask(client: httpx2.Client, prompt: str) -> Timing:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": REPLY_TOKENS, "ignore_eos": True}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    usage: dict[str, int] = {}
    sent, first, text = time.perf_counter(), 0.0, ""
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                usage = chunk.get("usage") or usage
                if text and not first:
                    first = time.perf_counter()
    if usage["completion_tokens"] != REPLY_TOKENS:
        raise click.ClickException(f"A reply has {usage['completion_tokens']} tokens, not {REPLY_TOKENS}.")
    return Timing(text, usage["prompt_tokens"], sent, first, time.perf_counter())


def together(client: httpx2.Client, prompts: Sequence[str]) -> list[Timing]:
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(lambda prompt: ask(client, prompt), prompts))


def elapsed(timings: Sequence[Timing]) -> float:
    return max(one.last for one in timings) - min(one.sent for one in timings)


def first_token(timings: Sequence[Timing]) -> float:
    return median(one.first - one.sent for one in timings)


def own_round(rig: Rig, ours: httpx2.Client, twin: httpx2.Client) -> dict[str, float]:
    """The twin is a second server, so that no prompt is in a prefix cache."""
    prompts = [rig.prose(PROMPT_WORDS) for _ in range(4)]
    alone, at_once = [ask(twin, prompt) for prompt in prompts], together(ours, prompts)
    if [one.text for one in alone] != [one.text for one in at_once]:
        raise click.ClickException("The clients did not get the replies that each gets alone.")
    shares = []
    for _ in range(3):  # The two differ by less than the noise, so it takes more turns.
        of_run = rig.run_speed(alone[-1].prompt_tokens, "--temperature", "0", "--max-tokens", str(REPLY_TOKENS))
        single = ask(ours, rig.prose(PROMPT_WORDS))
        shares.append((REPLY_TOKENS - 1) / (single.last - single.first) / of_run)
    return {
        "4 clients at once over one after another": elapsed(alone) / elapsed(at_once),
        "1 client's decode over chatui run's": median(shares),
    }


def peer_round(rig: Rig, ours: httpx2.Client, peers: Sequence[httpx2.Client]) -> dict[str, float]:
    """Against the peer's better setting, for each figure."""
    figures = {}
    for count in CLIENTS:
        prompts = [rig.prose(PROMPT_WORDS) for _ in range(count)]
        own, *theirs = (together(client, prompts) for client in (ours, *peers))
        figures[f"{count} at once: tok/s in all"] = count * REPLY_TOKENS / elapsed(own)
        figures[f"{count} at once: tok/s over llama-server's"] = min(map(elapsed, theirs)) / elapsed(own)
        figures[f"{count} at once: wait for the first token over llama-server's"] = first_token(own) / min(
            map(first_token, theirs)
        )
    return figures


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("model")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@click.option("--llama-server", "peer", metavar="PROGRAM", help="Compare with it. MODEL must be a GGUF file.")
@click.option("--rounds", default=5, type=click.IntRange(1))
@click.option("--threads", default=os.cpu_count(), type=click.IntRange(1))
def main(model: str, flags: tuple[str, ...], peer: str | None, rounds: int, threads: int) -> None:
    flags = (*flags, "--threads", str(threads))
    with ExitStack() as stack:
        rig = Rig(Path(stack.enter_context(tempfile.TemporaryDirectory())), model, flags)
        serve = [*CHATUI, "serve", model, *flags, "--no-speculate"]
        commands = [serve]
        if peer:
            sizes = "-t", str(threads), "-np", str(max(CLIENTS)), "-c", str(1024 * max(CLIENTS))
            commands = [[peer, "-m", model, *sizes, "-fa", attention] for attention in ("on", "off")]
        ours, *others = (stack.enter_context(running(command)) for command in (serve, *commands))
        for client in (ours, *others):
            ask(client, "Warm up.")
        results = defaultdict(list)
        for _ in range(rounds):
            for name, value in (peer_round(rig, ours, others) if peer else own_round(rig, ours, *others)).items():
                results[name].append(value)
    for name, values in results.items():
        sys.stdout.write(f"{name}: {median(values):.2f} ({min(values):.2f} to {max(values):.2f})\n")


if __name__ == "__main__":
    main()
