"""The app with its model picker open."""

from contextlib import asynccontextmanager

from support.app_driver import chat_app
from support.scripted import scripted_model


@asynccontextmanager
async def picker(model=None, **details):
    """The open picker. `app.loads` lists the names and options that a load was asked for."""

    def loader(name, options, monitor):
        loads.append((name, options))
        return scripted_model("Still here.", name=name)

    loads = []
    async with chat_app(model=model, **{"loader": loader, **details}) as app:
        app.loads = loads
        if model:
            await app.press("ctrl+l")
        await app.see("Choose a model")
        await app.until(lambda: "Looking for models" not in app.words)
        yield app
