"""`/serve`: the app's model, shared with the server's clients, and the requests that they have made."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from chatui.app.config import SAMPLING_OPTIONS, LayeredSettings
from chatui.app.server.access import Access
from chatui.app.server.errors import ApiError
from chatui.app.server.exchange import Exchange
from chatui.app.server.listener import Listener
from chatui.app.server.models import DEFAULT_NAMES, Lease, Listed, not_found, served_name
from chatui.app.server.service import Service
from chatui.app.session.model_slot import ModelSlot
from chatui.app.session.notes import Notes
from chatui.app.session.settings import INSPECTOR_LOGPROBS
from chatui.engines.backends.remote.loader import is_remote
from chatui.engines.core.model import Ability
from chatui.engines.core.options import LoadOptions
from chatui.engines.worker import Worker

REQUESTS_KEPT = 50
_POLL_S = 0.05


class Sharing:
    """The server's thread only reads the slot. `tick` and `close` are for the screen's thread."""

    top_logprobs = INSPECTOR_LOGPROBS

    def __init__(
        self, settings: Mapping[str, Any], slot: ModelSlot, worker: Worker, wake: Callable[[], object]
    ) -> None:
        """`wake` gets the screen to call `tick`, from any thread."""
        self._slot, self._worker, self._wake = slot, worker, wake
        self.exchanges: deque[Exchange] = deque(maxlen=REQUESTS_KEPT)
        self.active: set[Exchange] = set()
        self._notices: deque[str] = deque()
        self._told: set[str] = set()
        self._wants_model = False
        self.listener = Listener(Access.of(settings))
        # Not the system prompt or the panel's sliders, which are the user's own.
        defaults = LayeredSettings({key: value for key, value in settings.items() if key in SAMPLING_OPTIONS})
        self.listener.start(Service(self, defaults, self))

    @property
    def model_name(self) -> str:
        """Empty unless the model is a local one. A client must not spend the user's key on another server."""
        name, model = self._slot.name or "", self._slot.model
        is_local = Ability.LOCAL in model.abilities if model else not is_remote(name, LoadOptions())
        return served_name(name) if is_local else ""

    @property
    def is_busy(self) -> bool:
        return bool(self.active or self._notices or self._wants_model)

    def tick(self, notes: Notes) -> None:
        if self._wants_model:
            self._slot.wake()
            self._wants_model = False
        while self._notices:
            notes.tell(f"Server: {self._notices.popleft()}")

    def close(self) -> None:
        self.listener.close()

    def began(self, exchange: Exchange) -> None:
        self.exchanges.append(exchange)
        self.active.add(exchange)
        self._wake()

    def ended(self, exchange: Exchange) -> None:
        self._notices.extend(notice for notice in exchange.notices if notice not in self._told)
        self._told.update(exchange.notices)
        self.active.discard(exchange)
        self._wake()

    async def listed(self) -> list[Listed]:
        name, model = self.model_name, self._slot.model
        return [Listed(name, model.info.context if model else 0)] if name else []

    async def find(self, name: str) -> str:
        if not (shared := self.model_name):
            raise ApiError(503, "no_model", "The app has no local model. Choose one there.")
        if name not in DEFAULT_NAMES and name.casefold() != shared.casefold():
            raise not_found(name, f"The app shares only its own: ask for {shared}, or for default.")
        return shared

    @asynccontextmanager
    async def lease(self, name: str) -> AsyncIterator[Lease]:
        if not self._slot.model:  # It may have been unloaded when idle.
            self._wants_model = True
            self._wake()
        while not (model := self._slot.model):
            await self.find(name)
            await asyncio.sleep(_POLL_S)
        if Ability.LOCAL not in model.abilities or served_name(model.name) != name:
            raise not_found(name, "The app has changed its model.")
        yield Lease(model, self._worker)
