"""Makes the screenshots and the README's recording from the real app and a real model: `make screenshots`."""

import asyncio
import os
import re
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from textual import events

from chatui.app.config import Config
from chatui.app.session.session import Session
from chatui.app.store import Store
from chatui.app.tui.application import ChatApp

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FLAGS = {"seed": 1, "temperature": 0.6, "top_p": 0.9, "titles": False}
SIZE = (126, 41)
FOLDER = Path(__file__).parent.parent / "assets" / "screenshots"


Recording = runpy.run_path(str(Path(__file__).with_name("recording.py")))["Recording"]  # `-P` hides it from `import`.


async def record(session: Session) -> None:
    """In real time: a slider moves during a reply, and then a sweep streams."""
    app = ChatApp(session, Config(), MODEL)
    async with app.run_test(size=(126, 26)):
        recording = Recording(app)

        async def film(seconds: float = 0.0, until: Callable[[], object] = lambda: True) -> None:
            end = time.monotonic() + seconds
            while time.monotonic() < end or not until():
                await asyncio.sleep(0.1)
                recording.take_frame(time.monotonic())

        async def write(text: str) -> None:
            for word in re.findall(r"\S+ ?", text):
                app.post_message(events.Paste(word))
                await film(0.1)
            app.post_message(events.Key("enter", None))
            await film(0.2)

        while not session.slot.model:
            await asyncio.sleep(0.2)
        await write("Tell a long story about a lighthouse keeper.")
        app.post_message(events.Key("ctrl+s", None))
        await film(until=lambda: not session.reply or len(session.reply.tokens) > 50)
        for _ in range(4):
            app.post_message(events.Key("shift+right", None))
            await film(0.2)
        await film(1.0)
        for key in ("escape", "escape"):
            app.post_message(events.Key(key, None))
        await film(2.0)
        app.post_message(events.Key("ctrl+n", None))
        await write("/sweep temperature 0.2 0.7 1.2: Describe the sea in two sentences.")
        await film(until=lambda: not session.busy)
        await film(3.0)
        (FOLDER / "recording.svg").write_text(recording.as_svg(), encoding="utf-8")


async def shoot(session: Session) -> None:
    app = ChatApp(session, Config(), MODEL)
    async with app.run_test(size=SIZE) as pilot:

        async def until(condition: Callable[[], object]) -> None:
            while not condition():
                if errors := [note.text for note in session.notes if note.is_error]:
                    raise SystemExit(errors[0])
                await asyncio.sleep(0.2)

        async def say(text: str) -> None:
            before = session.chat.current
            app.post_message(events.Paste(text))
            app.post_message(events.Key("enter", None))
            await until(lambda: session.chat.current != before and not session.busy)

        async def save(name: str) -> None:
            await pilot.pause(0.2)
            svg = re.sub(r"@font-face \{.*?\}", "", app.export_screenshot(), flags=re.DOTALL)  # Loads no web font.
            svg = svg.replace("Fira Code, monospace", "Menlo, Consolas, DejaVu Sans Mono, monospace")
            svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1)  # Some viewers drop a span's leading spaces.
            (FOLDER / f"{name}.svg").write_text(svg, encoding="utf-8")

        await until(lambda: session.slot.model)
        await say("Show me how to check if a number is prime in Python.")
        await say("/retry")
        await pilot.press("ctrl+s")
        await save("chat")
        await pilot.press("escape")
        await pilot.press("ctrl+n")
        await say("Describe a lighthouse in a storm, in one paragraph.")
        await pilot.press("ctrl+t", "n", "n", "n", "n", "down")
        await save("inspector")
        await pilot.press("escape", "escape", "ctrl+n")
        await say("/sweep temperature 0.2 0.7 1.2: Describe the sea in two sentences.")
        await pilot.press("tab")
        await save("sweep")
        await pilot.press("enter", "ctrl+l")
        await pilot.pause(3)
        await save("picker")


for scene in (shoot, record):
    with tempfile.TemporaryDirectory() as home:
        os.environ["CHATUI_HOME"] = home
        with Store.open() as store:
            chat_session = Session(store, Config(), FLAGS)
            try:
                asyncio.run(scene(chat_session))
            finally:
                chat_session.close(10)
