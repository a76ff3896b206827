"""What the picker finds out about models and the machine. No call waits: an unknown answer is queried and is None."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from chatui.app import formatting
from chatui.app.session.session import Session
from chatui.app.store.records import Value
from chatui.app.tui.picker.background_query import QueryQueue
from chatui.app.tui.picker.items import Item, ModelFacts
from chatui.engines.backends.remote.endpoints import Endpoint
from chatui.engines.backends.remote.model_list import ServedModel, ask_for_models
from chatui.engines.core.contract import ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.planning.estimates import expected_plan
from chatui.engines.planning.local_profile import named_profile
from chatui.engines.planning.machine import Machine, after_unloading, this_machine, with_bandwidth
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.profile import Profile
from chatui.engines.sources.catalogue import CatalogueEntry
from chatui.engines.sources.catalogue.places import HUGGING_FACE
from chatui.engines.sources.hub.names import HubName
from chatui.engines.sources.hub.repos import Repo, look_up, plan_download, search

if TYPE_CHECKING:  # It imports numpy and tokenizers, which the first frame does not wait for.
    from chatui.engines.planning.draft_choice import DraftOffer

TYPING_PAUSE_S = 0.25
_ROWS_AHEAD = 60


class ModelInfo:
    def __init__(self, session: Session, on_answer: Callable[[], None]) -> None:
        self._session, self._on_answer = session, on_answer
        self.listings = QueryQueue(on_answer, max_waiting=8)
        self._profiles = QueryQueue(on_answer, max_waiting=_ROWS_AHEAD)
        self._machine = QueryQueue(on_answer)
        self._searches = QueryQueue(on_answer, debounce_s=TYPING_PAUSE_S)
        self._hub_models = QueryQueue(on_answer, debounce_s=TYPING_PAUSE_S)
        self._draft_offers = QueryQueue(on_answer, debounce_s=TYPING_PAUSE_S)
        self._servers: dict[Endpoint, QueryQueue] = {}
        self._options: dict[str, LoadOptions] = {}
        self.chosen: dict[str, dict[str, Value]] = {}
        """By model: the settings that were chosen here, which are kept if it is loaded."""

    def options(self, name: str = "") -> LoadOptions:
        if name not in self._options:
            self._options[name] = self._session.settings.options_for(name)
        return replace(self._options[name], **self.chosen.get(name, {}))  # type: ignore[arg-type]

    def machine(self) -> Machine | None:
        """As it will be once the loaded model has been closed."""
        options, model, is_busy = self.options(), self._session.slot.model, self._session.busy
        loaded = model.info if model else None

        def query(_: Monitor) -> Machine:
            return after_unloading(with_bandwidth(this_machine(options), options, is_busy=is_busy), loaded)

        answer = self._machine.ask("machine", query)
        return answer if isinstance(answer, Machine) else None

    def search(self, query: str) -> list[Repo] | ChatuiError | None:
        return self._searches.ask(query, partial(search, query))

    def served(self, endpoint: Endpoint) -> list[ServedModel] | ChatuiError | None:
        queue = self._servers.setdefault(endpoint, QueryQueue(self._on_answer))
        cache_dir = self.options().cache_dir
        return queue.ask(endpoint, lambda monitor: ask_for_models(endpoint, cache_dir, monitor.check))

    def facts(self, item: Item, *, online: bool = True) -> ModelFacts:
        """Only the selected row is worth a request to the Hub."""
        known = ModelFacts(profile=item.profile or Profile(), size=item.size, format=item.format, repo=item.repo)
        if item.local:
            return self._local_facts(item.local, known)
        if not item.hub or item.profile or not online:
            return known
        answer = self._hub_models.ask(item.hub, partial(_hub_facts, item.hub, item.repo, self.options(item.name)))
        if isinstance(answer, ChatuiError):
            return replace(known, fault=str(answer))
        return answer or replace(known, is_pending=True)

    def draft_offer(self, item: Item) -> "DraftOffer | None":
        """For the selected row only, since it reads tokenizers."""
        machine, facts, options = self.machine(), self.facts(item), self.options(item.name)
        if machine is None or facts.refusal or not (plan := expected_plan(facts.profile, machine, options)):
            return None
        answer = self._draft_offers.ask((item.name, plan.quant), lambda _: _draft_offers(item, plan, options))
        return answer[0] if isinstance(answer, list) and answer else None

    def ask_again(self, item: Item) -> None:
        self._hub_models.forget(item.hub)
        if item.endpoint in self._servers:
            self._servers[item.endpoint].forget(item.endpoint)

    def close(self) -> None:
        queues = self.listings, self._profiles, self._searches, self._hub_models, self._draft_offers
        for queue in (*queues, *self._servers.values()):
            queue.close()

    def _local_facts(self, model: CatalogueEntry, known: ModelFacts) -> ModelFacts:
        if model.fault or not model.complete:
            return replace(known, fault=model.fault or _unfinished(model))
        source, cache_dir = ModelSource(model.name, model.path), self.options().cache_dir
        answer = self._profiles.ask(source, lambda _: named_profile(source, cache_dir))
        if not isinstance(answer, Profile):
            return replace(known, fault=str(answer or ""), is_pending=answer is None)
        return replace(known, profile=answer, format=formatting.file_format(model.format, answer.stored_quant))


def _unfinished(model: CatalogueEntry) -> str:
    if model.place == HUGGING_FACE:
        return "Its download did not finish. Enter goes on where it stopped."
    return "Some of its files are missing. Finish the download in the program that began it."


def _draft_offers(item: Item, plan: Plan, options: LoadOptions) -> list["DraftOffer"]:
    from chatui.engines.planning.draft_choice import offer_for
    from chatui.engines.sources.model_files import files_at

    tokenizer = files_at(item.local.path).tokenizer if item.local else None
    offer = offer_for(item.name, plan, tokenizer, options.cache_dir)
    return [offer] if offer else []


def _hub_facts(name: HubName, repo: Repo | None, options: LoadOptions, monitor: Monitor) -> ModelFacts:
    from chatui.engines.planning.hub_profile import inspect_hub_model

    if repo is None or not repo.files:  # A search result lists no files.
        repo = look_up(name.repo, monitor)
    model = inspect_hub_model(*plan_download(name, repo, True, monitor), monitor)
    kind = formatting.file_format(model.format, model.profile.stored_quant)
    facts = ModelFacts(profile=model.profile, size=model.size, format=kind, repo=model.repo, fault=model.fault)
    return replace(facts, refusal=model.refusal(options) or "")
