"""The main screens against stored ones."""

import pytest

from chatui.app.config import Config
from support.app_driver import chat_app
from support.scripted import logits_for
from support.snapshots import assert_as_stored

REPLY = [
    "<think>Trial division will do.</think>Try each **odd** number up to `√n`",
    logits_for({":": 0, ".": -0.5, ",": -2, ";": -3, "!": -4, " ": -5, ")": -6, "?": -7}),
    "\n\n```python\ndef is_prime(n):  # n > 2\n    return all(n % d for d in range(3, n, 2))\n```\n\n- simple\n- slow",
    logits_for({".": 0, "!": -0.5, ",": -2, ";": -3, ":": -4, " ": -5, ")": -6, "?": -7}),
]
NARROW, WIDE = (80, 24), (140, 40)
SCREENS = {
    "chat": ("dark", NARROW, ()),
    "chat-light": ("light", NARROW, ()),
    "chat-no-color": (None, NARROW, ("tab",)),
    "wide": ("dark", WIDE, ("tab",)),
    "welcome": ("dark", NARROW, ("ctrl+n",)),
    "settings": ("dark", NARROW, ("ctrl+s",)),
    "inspector": ("light", NARROW, ("ctrl+t", "end")),
    "search": ("dark", NARROW, ("ctrl+o", *"prime")),
    "compare": ("dark", WIDE, ("tab", "s")),
    "help": ("dark", NARROW, ("f1",)),
}


@pytest.mark.parametrize("name", SCREENS)
async def test_screen(name, monkeypatch):
    theme, size, keys = SCREENS[name]
    if theme is None:
        monkeypatch.setenv("NO_COLOR", "1")
    config = Config({"theme": theme or "dark", "seed": 1, "top_k": 2})
    async with chat_app("Divide it.", REPLY, model="someone/tiny-chat", config=config, size=size) as app:
        await app.say("How do I test for a prime?")
        await app.say("/retry")
        for message in app.session.chat.messages.values():
            if message.generation:
                message.generation.tokens_per_s, message.generation.reasoning_s = 75.0, 0.4
        await app.resize(size[0] - 50, size[1])  # Lays the messages out again, with those figures.
        await app.resize(*size)
        await app.press(*keys)
        assert_as_stored(app, name)


@pytest.mark.parametrize(("name", "size"), [("sweep", WIDE), ("sweep-stacked", NARROW)])
async def test_sweep(name, size):
    config = Config({"theme": "dark", "seed": 1, "top_k": 2})
    async with chat_app("Divide it.", REPLY, "Ask a *sieve*.", config=config, size=size, parallel=4) as app:
        await app.say("/sweep temperature 0.2 0.7 1.2: How do I test for a prime?")
        for message in app.session.sweep.messages:
            message.generation.tokens_per_s, message.generation.reasoning_s = 75.0, 0.4
        await app.resize(size[0] - 50, size[1])
        await app.resize(*size)
        await app.press("tab")
        assert_as_stored(app, name)
