"""All that the picker finds out while it is open. Nothing here waits: what is not known yet is asked for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from chatui.app import formatting
from chatui.app.session.session import Session
from chatui.app.store.records import Value
from chatui.app.tui.picker.background_query import Lane
from chatui.app.tui.picker.items import Facts, Item
from chatui.engines.backends.remote.endpoints import Endpoint
from chatui.engines.backends.remote.model_list import ServedModel, ask_for_models
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.planning.local_profile import profile_of
from chatui.engines.planning.machine import Machine, measured, this_machine
from chatui.engines.planning.profile import Profile
from chatui.engines.sources.catalogue import LocalModel
from chatui.engines.sources.catalogue.places import HUGGING_FACE
from chatui.engines.sources.hub.names import HubName
from chatui.engines.sources.hub.repos import Repo, look_up, search

TYPING_PAUSE_S = 0.25
_ROWS_AHEAD = 60


class Knowledge:
    def __init__(self, session: Session, on_answer: Callable[[], None]) -> None:
        self._session, self._on_answer = session, on_answer
        self.listings, self._profiles = Lane(on_answer, room=8), Lane(on_answer, room=_ROWS_AHEAD)
        self._machine = Lane(on_answer)
        self._searches, self._offers = Lane(on_answer, pause=TYPING_PAUSE_S), Lane(on_answer, pause=TYPING_PAUSE_S)
        self._servers: dict[Endpoint, Lane] = {}
        self._options: dict[str, LoadOptions] = {}
        self.chosen: dict[str, dict[str, Value]] = {}
        """By model: the settings that were chosen here, which are kept if it is loaded."""

    def options(self, name: str = "") -> LoadOptions:
        if name not in self._options:
            self._options[name] = self._session.settings.options_for(name)
        return replace(self._options[name], **self.chosen.get(name, {}))  # type: ignore[arg-type]

    def machine(self) -> Machine | None:
        """As it will be once the present model has made way."""
        options, model = self.options(), self._session.slot.model
        info, is_busy = model.info if model else None, self._session.busy

        def look(_: Monitor) -> Machine:
            machine = measured(this_machine(options), options, is_busy=is_busy)
            if info and info.device.startswith("cuda") and machine.card_bytes:
                cards = machine.card_bytes + info.weight_bytes, machine.all_cards_bytes + info.weight_bytes
                return replace(machine, card_bytes=cards[0], all_cards_bytes=cards[1])
            # Packed weights are mapped from their file, and the system counts those as free already.
            is_mapped = info is None or (info.engine == "native" and info.device == "cpu" and info.quant != "none")
            return replace(machine, free_bytes=machine.free_bytes + (0 if is_mapped or not info else info.weight_bytes))

        answer = self._machine.ask("machine", look)
        return answer if isinstance(answer, Machine) else None

    def search(self, query: str) -> list[Repo] | ChatuiError | None:
        return self._searches.ask(query, partial(search, query))

    def served(self, endpoint: Endpoint) -> list[ServedModel] | ChatuiError | None:
        lane = self._servers.setdefault(endpoint, Lane(self._on_answer))
        cache_dir = self.options().cache_dir
        return lane.ask(endpoint, lambda monitor: ask_for_models(endpoint, cache_dir, monitor.check))

    def facts(self, item: Item, *, online: bool = True) -> Facts:
        """Only the chosen row is worth a question to the Hub."""
        known = Facts(profile=item.profile or Profile(), size=item.size, format=item.format, repo=item.repo)
        if item.local:
            return self._on_disk(item.local, known)
        if not item.hub or item.profile or not online:
            return known
        answer = self._offers.ask(item.hub, partial(_offered, item.hub, item.repo))
        if isinstance(answer, ChatuiError):
            return replace(known, fault=str(answer))
        return answer or replace(known, is_pending=True)

    def ask_again(self, item: Item) -> None:
        self._offers.forget(item.hub)
        if item.endpoint in self._servers:
            self._servers[item.endpoint].forget(item.endpoint)

    def close(self) -> None:
        for lane in (self.listings, self._profiles, self._searches, self._offers, *self._servers.values()):
            lane.close()

    def _on_disk(self, model: LocalModel, known: Facts) -> Facts:
        if model.fault or not model.complete:
            return replace(known, fault=model.fault or _unfinished(model))
        path: Path = model.path
        cache_dir = self.options().cache_dir
        answer = self._profiles.ask(path, lambda _: profile_of(path, cache_dir))
        if not isinstance(answer, Profile):
            return replace(known, fault=str(answer or ""), is_pending=answer is None)
        return replace(known, profile=answer, format=formatting.file_format(model.format, answer.stored_quant))


def _unfinished(model: LocalModel) -> str:
    if model.place == HUGGING_FACE:
        return "Its download did not finish. Enter fetches the rest, and keeps the files that are here."
    return "Some of its files are missing. Finish the download in the program that began it."


def _offered(model: HubName, repo: Repo | None, monitor: Monitor) -> Facts:
    from chatui.engines.planning.hub_profile import offer_of

    offer = offer_of(model, repo if repo and repo.files else look_up(model.repo, monitor), monitor)
    kind = formatting.file_format(offer.format, offer.profile.stored_quant)
    return Facts(profile=offer.profile, size=offer.size, format=kind, repo=offer.repo, fault=offer.fault)
