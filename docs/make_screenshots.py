"""Makes the screenshots from the real app and a real model: `make screenshots`."""

import asyncio
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from textual import events

from chatui.app.config import Config
from chatui.app.session.session import Session
from chatui.app.store import Store
from chatui.app.tui.application import ChatApp

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FLAGS = {"seed": 1, "temperature": 0.6, "top_p": 0.9}
SIZE = (126, 37)
FOLDER = Path(__file__).parent.parent / "assets" / "screenshots"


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


with tempfile.TemporaryDirectory() as home:
    os.environ["CHATUI_HOME"] = home
    with Store.open() as store:
        chat_session = Session(store, Config(), FLAGS)
        try:
            asyncio.run(shoot(chat_session))
        finally:
            chat_session.close(10)
