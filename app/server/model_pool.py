"""The models of `chatui serve`: any that is on this machine, loaded on demand and freed when idle."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace

from chatui.app.config import ONE_MODEL_KEYS
from chatui.app.server import limits
from chatui.app.server.errors import as_api_error
from chatui.app.server.models import DEFAULT_NAMES, Lease, Listed, not_found, served_name
from chatui.engines.core.contract import ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.model import Model
from chatui.engines.core.option_spec import specs_of
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Notice, Progress
from chatui.engines.planning.estimates import expected_plan
from chatui.engines.planning.local_profile import named_profile
from chatui.engines.planning.machine import this_machine
from chatui.engines.sources.catalogue import models_on_disk
from chatui.engines.sources.catalogue.folders import added_folders
from chatui.engines.worker import Failed, Job, Loaded, Loader, Worker, load_model

_POLL_S = 0.01
_CLOSE_S = 10.0


@dataclass(eq=False)
class _Entry:
    load_name: str
    options: LoadOptions
    idle_s: float
    """It is freed after this long without a request; 0 is never."""
    source: ModelSource | None = None
    lease: Lease | None = None
    loading: "asyncio.Task[None] | None" = None
    users: int = 0
    used_at: float = field(default_factory=time.monotonic)
    idle_timer: asyncio.TimerHandle | None = None


class ModelPool:
    """It lives on the server's thread, except for `preload` before that starts, and `close` after it has ended."""

    def __init__(
        self, options: LoadOptions, idle_minutes: float | None, tell: Callable[[str], None], loader: Loader = load_model
    ) -> None:
        self._options, self._idle_minutes, self._tell, self._loader = options, idle_minutes, tell, loader
        self._entries: dict[str, _Entry] = {}
        self._default = ""
        self._workers: dict[Worker, Job] = {}  # With the load of each.
        self._changing = asyncio.Lock()

    def preload(self, name: str, report: Callable[[Progress | Notice], None]) -> str:
        """The model that the user named, and the only one that may be downloaded or bring code. Returns its name."""
        worker, job = self._start_load(name, self._options, may_download=True)
        while not (model := _poll(job, report)):
            time.sleep(_POLL_S)
        self._default = served_name(model.name)
        entry = _Entry(model.name, self._options, 60 * (self._idle_minutes or 0), lease=Lease(model, worker))
        self._entries[self._default] = entry
        return self._default

    def start_timers(self) -> None:
        for name in self._entries:
            self._start_idle_timer(name)

    def close(self) -> bool:
        """Whether every worker has ended."""
        for job in self._workers.values():
            job.monitor.cancel()
        loaded = {entry.lease.worker for entry in self._entries.values() if entry.lease}
        ended = [worker.close(_CLOSE_S if worker in loaded else 0.2) for worker in self._workers]
        return all(ended)

    async def listed(self) -> list[Listed]:
        await self._scan()
        leases = {name: entry.lease for name, entry in self._entries.items()}
        return [Listed(name, lease.model.info.context if lease else 0) for name, lease in leases.items()]

    async def find(self, name: str) -> str:
        wanted = self._default if name in DEFAULT_NAMES else name
        if wanted and not self._named(wanted):
            await self._scan()
        if found := self._named(wanted):
            return found
        raise not_found(name, "GET /v1/models lists them, and `chatui pull` downloads more.")

    @asynccontextmanager
    async def lease(self, name: str) -> AsyncIterator[Lease]:
        entry = self._entries[name]
        while not entry.lease:
            entry.loading = entry.loading or asyncio.create_task(self._load(name))
            await asyncio.shield(entry.loading)  # A client that gives up will ask again.
        entry.users += 1
        try:
            yield entry.lease
        finally:
            entry.users, entry.used_at = entry.users - 1, time.monotonic()
            self._start_idle_timer(name)

    def _named(self, name: str) -> str | None:
        if name in self._entries:
            return name
        spellings = name.casefold(), f"ollama:{name}".casefold(), f"ollama:{name}:latest".casefold()
        return next((known for known in self._entries if known.casefold() in spellings), None)

    async def _scan(self) -> None:
        defaults = {key: specs_of(LoadOptions)[key].default for key in (*ONE_MODEL_KEYS, "template")}
        engine = "auto" if self._options.engine in ("checkpoint", "remote") else self._options.engine
        options = replace(self._options, **defaults, engine=engine)
        idle_s = 60 * (limits.IDLE_MINUTES if self._idle_minutes is None else self._idle_minutes)
        for found in await asyncio.to_thread(lambda: models_on_disk(added_folders())):
            if found.complete and not found.fault:
                entry = next((one for one in self._entries.values() if one.load_name == found.name), None)
                name = served_name(found.name)
                if entry is None:
                    while name in self._entries:  # Such as two folders that are both called "final".
                        name += "+"
                    entry = self._entries[name] = _Entry(found.name, options, idle_s)
                entry.source = ModelSource(found.name, found.path)

    async def _load(self, name: str) -> None:
        entry = self._entries[name]

        def report(event: Progress | Notice) -> None:
            if isinstance(event, Notice):
                self._tell(f"{name}: {event.text}")

        try:
            async with self._changing:
                await self._make_room(entry)
                self._tell(f"Loading {name}.")
                worker, job = self._start_load(entry.load_name, entry.options, may_download=False)
                try:
                    while not (model := _poll(job, report)):
                        await asyncio.sleep(_POLL_S)
                except Exception as error:
                    self._tell(f"{name} did not load. {(failure := as_api_error(error, is_ours=True))}")
                    await self._close(worker)
                    raise failure from None
                entry.lease, entry.used_at = Lease(model, worker), time.monotonic()
                self._start_idle_timer(name)
        finally:
            entry.loading = None

    async def _make_room(self, entry: _Entry) -> None:
        """An idle model goes before the new one gives up any precision. A busy one goes only if it must."""
        while loaded := [name for name, other in self._entries.items() if other.lease]:
            oldest = min(loaded, key=lambda name: (self._entries[name].users > 0, self._entries[name].used_at))
            fits, is_uncut = await asyncio.to_thread(_outlook, entry)
            if len(loaded) < limits.LOADED_MODELS and fits and (is_uncut or self._entries[oldest].users):
                return
            await self._free(oldest, "to make room")

    async def _free(self, name: str, reason: str) -> None:
        """Its running requests end first. New ones wait for the next load."""
        entry = self._entries[name]
        lease, entry.lease = entry.lease, None
        while entry.users:
            await asyncio.sleep(_POLL_S)
        if lease:
            worker, lease = lease.worker, None
            await self._close(worker)
            self._tell(f"Freed {name} {reason}.")

    def _start_idle_timer(self, name: str) -> None:
        entry = self._entries[name]

        async def free_if_idle() -> None:
            async with self._changing:
                if not entry.users and time.monotonic() - entry.used_at >= 0.99 * entry.idle_s:
                    await self._free(name, "as it was idle")

        if entry.idle_timer:
            entry.idle_timer.cancel()
        if entry.idle_s:
            loop = asyncio.get_running_loop()
            entry.idle_timer = loop.call_later(entry.idle_s, lambda: loop.create_task(free_if_idle()))

    def _start_load(self, name: str, options: LoadOptions, *, may_download: bool) -> tuple[Worker, Job]:
        worker = Worker(self._loader)
        self._workers[worker] = worker.load(name, options, may_download=may_download)
        return worker, self._workers[worker]

    async def _close(self, worker: Worker) -> None:
        await asyncio.to_thread(worker.close, _CLOSE_S)
        del self._workers[worker]


def _poll(job: Job, report: Callable[[Progress | Notice], None]) -> Model | None:
    for event in job.drain():
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Loaded):
            return event.model
        if isinstance(event, Progress | Notice):
            report(event)
    return None


def _outlook(entry: _Entry) -> tuple[bool, bool]:
    """Whether it fits in the free memory, and whether it does so with nothing given up. If unknown, neither."""
    with suppress(ChatuiError):
        if entry.source:
            profile = named_profile(entry.source, entry.options.cache_dir)
            if plan := expected_plan(profile, this_machine(entry.options), entry.options):
                return plan.fits, not plan.notices
    return False, False
