"""Kills at random moments, and a long sitting. `KILLS=100` in the environment makes for more kills."""

import gc
import os
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import psutil

from chatui.engines import LoadOptions, Sampling, load
from chatui.engines.core.progress import Monitor, Notice
from chatui.engines.worker import load_model
from support.app_driver import chat_app, stored_chats
from support.model_files import model_files, write_files
from support.processes import scripted_app
from support.scripted import generate

KILLS = int(os.environ.get("KILLS", 10))
SCRIPT = "".join(f"w{number} " for number in range(20_000))
PROMPT = "A prompt that is long enough for its KV cache to be worth saving. " * 2
WRITE_CACHES_FOR_EVER = f"""
import shutil, sys
from chatui.engines import *
print(flush=True)
while True:
    with load(sys.argv[1], LoadOptions(device="cpu", threads=1)) as model:
        list(model.generate(Request(messages=(Message("user", {PROMPT!r}),)), Control(Sampling(max_tokens=1))))
        model.save_state()
    shutil.rmtree(sys.argv[2])
"""


def watch(terminal, seconds):
    """The last word on screen, at each moment when that changed."""
    seen, end = {}, time.monotonic() + seconds
    while time.monotonic() < end:
        terminal.wait(0.01)
        seen.setdefault(max(map(int, re.findall(rb"w(\d+) ", terminal.output)), default=-1), time.monotonic())
    return seen


def test_a_kill_loses_no_sent_message_and_at_most_a_second_of_the_reply(chatui_home):
    chance, sent = random.Random(1), []
    for number in range(KILLS):
        with scripted_app("talker") as terminal:
            terminal.expect("is ready")
            sent.append(f"message {number}")
            terminal.send(f"{sent[-1]}\r")
            terminal.expect("w0")
            seen = watch(terminal, chance.uniform(0.02, 2))
            terminal.process.kill()
        chats = stored_chats()
        assert [one.content for chat in reversed(chats) for one in chat.branch() if one.role == "user"] == sent
        last = chats[0].branch()[-1]
        reply = last.content if last.role == "assistant" else ""
        assert SCRIPT.startswith(reply)
        # Counted back from the app's own last drawing, so that a stalled machine cannot fail this.
        due = max((word for word, moment in seen.items() if moment < max(seen.values()) - 1), default=-1)
        assert due < 0 or f"w{due} " in reply
    with closing(sqlite3.connect(chatui_home / "data" / "chats.db")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)


def test_a_kill_during_a_cache_write_changes_no_later_reply(tmp_path, chatui_home):
    folder, cache = write_files(tmp_path / "model", model_files(hidden_size=256)), chatui_home / "cache"
    chance, events = random.Random(1), []

    def reply():
        with load(str(folder), LoadOptions(device="cpu", threads=1), Monitor(events.append)) as model:
            return generate(model, PROMPT, Sampling(temperature=0, max_tokens=8), ignore_eos=True)[-1].token_ids

    expected = reply()
    for _ in range(KILLS):
        shutil.rmtree(cache)
        with subprocess.Popen(
            [sys.executable, "-P", "-c", WRITE_CACHES_FOR_EVER, folder, cache], stdout=subprocess.PIPE
        ) as writer:
            writer.stdout.readline()
            time.sleep(chance.uniform(0, 0.3))
            assert writer.poll() is None
            writer.kill()
        assert reply() == expected
    assert not [event for event in events if isinstance(event, Notice) and "damaged" in event.text]


async def worker_at_rest(app):
    """It reads and writes KV states after the app has gone idle, and has a file open meanwhile."""
    reached = threading.Event()
    app.session.worker._submit(lambda job: reached.set())
    await app.until(reached.is_set)


async def test_200_turns_with_stops_edits_and_switches_leak_nothing(tmp_path):
    files = model_files(hidden_size=256, max_position_embeddings=512)
    names = [str(write_files(tmp_path / name, files)) for name in "ab"]
    process, in_use = psutil.Process(), {}
    flags = {"device": "cpu", "ignore_eos": True, "max_tokens": 12, "threads": 2}
    async with chat_app(model=names[0], loader=load_model, flags=flags) as app:
        for turn in range(1, 201):
            await app.paste(f"Turn {turn}")
            await app.press("enter", *["escape"] * (turn % 4 == 0))
            await app.idle()
            if turn % 7 == 0:
                await app.paste("/edit")
                await app.press("enter")
                await app.say("!")
            if turn % 10 == 0:
                await app.paste(f"/model {names[turn // 10 % 2]}")
                await app.say("")
            if turn % 50 == 0:
                assert sum(one.role == "user" for one in app.session.chat.branch()) == 50
                await app.press("ctrl+n")
                await worker_at_rest(app)
                gc.collect()
                in_use[turn] = (
                    process.memory_info().rss,
                    threading.active_count() + process.num_threads(),
                    process.num_fds(),
                )
        assert not [note for note in app.session.notes if note.is_error]
    memory, threads, open_files = (late - early for early, late in zip(in_use[100], in_use[200], strict=True))
    assert threads <= 0
    assert open_files <= 0
    assert memory < 5_000_000
