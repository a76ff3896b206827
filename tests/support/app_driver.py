"""Drives the real app by keys and clicks, over a scripted model, and reads what is on its screen."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

from textual import events

from chatui.app.config import Config
from chatui.app.logs import log_path
from chatui.app.session.session import Session
from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.app.store.records import ChatMessage
from chatui.app.tui.application import ChatApp
from support.scripted import scripted_model

PATIENCE_S = 120
_CHARACTERS = {"space": " "}


class Driver:
    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot
        self.session, self.screen = app.session, app.chat_screen

    @property
    def engine(self):
        return self.session.slot.model.engine

    @property
    def draft(self):
        return self.screen.composer.text

    @property
    def contents(self):
        return [message.content for message in self.session.chat.branch()]

    @property
    def last(self):
        return self.session.chat.branch()[-1]

    @property
    def strips(self):
        """Textual's public screenshot is an SVG, so this reads its private compositor."""
        with self.app._context():
            return self.app.screen._compositor.render_strips()

    @property
    def lines(self):
        return [strip.text for strip in self.strips]

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def words(self):
        """The screen's text with its wrapping undone."""
        return " ".join(self.text.replace("│", " ").split())

    async def post(self, *messages):
        done = asyncio.Event()
        for message in messages:
            self.app.post_message(message)
        self.app.call_later(done.set)
        await done.wait()
        await self.settle()

    async def settle(self):
        for _ in range(2):
            await self.pilot.pause(0)

    async def press(self, *keys):
        await self.post(*(events.Key(key, key if len(key) == 1 else _CHARACTERS.get(key)) for key in keys))

    async def type(self, text):
        await self.press(*text)

    async def paste(self, text):
        await self.post(events.Paste(text))

    async def send(self, text):
        await self.press(*text, "enter")

    async def say(self, text):
        await self.send(text)
        await self.idle()

    async def pick(self, model):
        """Choose a model in the open picker."""
        await self.paste(model)
        await self.press("enter")
        await self.until(lambda: self.app.screen is self.screen)
        await self.idle()

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline, f"Waited in vain. The screen:\n{self.text}"
            await asyncio.sleep(0.01)
        await self.settle()

    async def see(self, text):
        await self.until(lambda: text in self.words)

    async def step_until(self, condition):
        """Let a gated engine run, one step at a time."""
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline, f"Waited in vain. The screen:\n{self.text}"
            self.engine.allow_one_more()
            await asyncio.sleep(0.02)
            self.session.tick()
        self.screen.sync()
        await self.settle()

    async def idle(self):
        await self.until(lambda: not self.session.busy)

    def find(self, text):
        y = next(y for y, line in enumerate(self.lines) if text in line)
        return self.lines[y].index(text), y

    async def click(self, text, shift=0):
        x, y = self.find(text)
        await self.pilot.click(offset=(x + shift, y))
        await self.post()

    async def resize(self, width, height):
        await self.pilot.resize_terminal(width, height)
        await self.settle()


@asynccontextmanager
async def chat_app(
    *replies, model="scripted", loader=None, flags=None, config=None, size=(80, 24), wait=True, **details
):
    """The app, with `model` loaded unless `wait` is off. `replies` and `details` are those of `scripted_model`."""
    config = config or Config()
    loader = loader or (lambda name, options, monitor: scripted_model(*replies, name=name, **details))
    with Store.open() as store:
        session = Session(store, config, {"titles": False} | (flags or {}), loader)
        app = ChatApp(session, config, model)
        try:
            async with app.run_test(size=size) as pilot:
                driver = Driver(app, pilot)
                await driver.until(lambda: session.slot.name or session.notes or len(app.screen_stack) > 1)
                if wait:
                    await driver.idle()
                yield driver
        finally:
            if session.slot.model and hasattr(getattr(session.slot.model, "engine", None), "allow_all"):
                session.slot.model.engine.allow_all()
            session.close(PATIENCE_S)
    assert not any("Unexpected" in note.text for note in session.notes), log_path().read_text()


def saved_chat(*texts, store=None, **fields):
    """Save a chat whose messages alternate between the user and the assistant."""
    chat = Chat(**fields)
    for number, text in enumerate(texts):
        chat.add(ChatMessage(parent=chat.current, role="assistant" if number % 2 else "user", content=text))
    if store:
        store.save(chat)
    else:
        with Store.open() as store:
            store.save(chat)
    return chat


def stored_chats():
    with Store.open() as store:
        return [store.load(summary.id) for summary in store.chats()]


def stored_draft(chat_id=None):
    """All the unsent text that the file holds for a chat, whichever chatui wrote it."""
    with Store.open() as store:
        query = "SELECT value FROM memory WHERE key = ?1 OR key GLOB ?1 || ':*'"
        rows = store._database.connection.execute(query, (f"draft:{chat_id or ''}",))
        return "\n\n".join(json.loads(value) for (value,) in rows)


def prompt_of(engine):
    """The text that a scripted engine holds, without its control tokens."""
    return bytes(token for token in engine.ids if token < 256).decode(errors="replace")
