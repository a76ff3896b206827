"""Many clients at once, some of which leave or send nonsense. `REQUESTS=2000` makes it longer."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil

from chatui.engines.sources.catalogue.folders import add_folder
from support.families import save_case
from support.serving import serve_command

REQUESTS = int(os.environ.get("REQUESTS", 400))
MODELS = "llama", "qwen3_5", "gemma3", "qwen3_moe"
ROUTES = "chat/completions", "completions", "responses", "messages"


def text_of(event):
    if "choices" in event:
        return "".join(
            choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in event["choices"]
        )
    delta = event.get("delta", {})
    return delta if isinstance(delta, str) else delta.get("text", "")


def test_no_reply_hangs_or_mixes_and_memory_stays(tmp_path, chatui_home, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    for name in MODELS:
        save_case(tmp_path / "models" / name, name, max_position_embeddings=512)
    add_folder(tmp_path / "models")

    def events(model, route, number, limit=24):
        text = f"{number} {route} " * 3
        fields = {
            "messages": [{"role": "user", "content": text}],
            "input": text,
            "prompt": text,
            "seed": len(text) + 100 * number,
        }
        return server.events(route, model=model, max_tokens=limit, max_output_tokens=limit, ignore_eos=True, **fields)

    def one_request(seed):
        rng = random.Random(seed)
        case = rng.choices(MODELS, (8, 8, 3, 1))[0], rng.choice(ROUTES), rng.randrange(4)
        if (kind := rng.random()) < 0.1:
            body = rng.choice([b"{", b"[" * 999, json.dumps({"model": case[0], "messages": 5}).encode()])
            assert server.http.post(f"/v1/{case[1]}", content=body).status_code == 400
        elif kind < 0.3:
            stream = events(*case, limit=400)
            next(stream)
            stream.close()
        else:
            assert "".join(map(text_of, events(*case))) == alone[case]

    with serve_command("--device", "cpu", "--threads", "1", log=tmp_path / "stderr") as server:
        cases = [(model, route, number) for model in MODELS for route in ROUTES for number in range(4)]
        alone = {case: "".join(map(text_of, events(*case))) for case in cases}
        assert len(set(alone.values())) > 0.9 * len(cases)
        process, sizes = psutil.Process(server.process.pid), []
        with ThreadPoolExecutor(32) as clients:
            for part in range(4):
                list(clients.map(one_request, range(part, REQUESTS, 4)))
                sizes.append(process.memory_info().rss)
        print("MB after each quarter:", [size // 10**6 for size in sizes])
        assert sizes[-1] < sizes[1] + 30_000_000 and process.num_threads() < 30
        process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
    assert "Freed" in (tmp_path / "stderr").read_text()
    assert (chatui_home / "data" / "chatui.log").read_text() == ""
