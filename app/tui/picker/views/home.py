"""The picker's first list: this machine, the user's servers, suggestions and the Hub."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from chatui.app import formatting
from chatui.app.tui.picker.items import Item, local_item
from chatui.app.tui.picker.model_info import ModelInfo
from chatui.app.tui.picker.views.folder import browse, path_item
from chatui.app.tui.picker.views.servers import add_server, server_items, typed_address_items
from chatui.app.tui.picker.views.view import FIRST_SCAN_WAIT_S, Navigator, PickerView, is_path, matching
from chatui.engines.backends.remote.endpoints import Endpoint, is_server_address, read_endpoints
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import user_path
from chatui.engines.core.progress import Monitor
from chatui.engines.planning.suggestions import STARTER, suggestions
from chatui.engines.sources.catalogue import models_on_disk
from chatui.engines.sources.catalogue.folders import added_folders
from chatui.engines.sources.catalogue.places import HUGGING_FACE
from chatui.engines.sources.hub.client import HubUnreachable
from chatui.engines.sources.hub.names import HubName, is_hub_url, parse_hub_name
from chatui.engines.sources.hub.repos import Repo
from chatui.engines.sources.training_runs import is_checkpoint_file, is_training_run

_SHORTEST_SEARCH = 2
_TYPED, _MORE = "As typed", "More"


@dataclass
class Listing:
    models: list[Item] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    endpoints: list[Endpoint] = field(default_factory=list)
    fault: str = ""


class HomeView(PickerView):
    placeholder = "Filter, search Hugging Face, or paste a link or a path"

    def __init__(
        self, navigator: Navigator, info: ModelInfo, title: str, recent: Sequence[str], downloading: Collection[str]
    ) -> None:
        """`downloading` is a live view of the names whose download is running."""
        super().__init__(title)
        self._navigator = navigator
        self._info = info
        self._recent = recent
        self._downloading = downloading
        self._listing = Listing()
        self.rescan()

    def rescan(self) -> None:
        self._info.listings.forget("home")
        self._info.listings.ask("home", self._scan)
        self._info.listings.wait(FIRST_SCAN_WAIT_S)

    def find(self, query: str) -> list[Item]:
        items, text = self._all_items(), query.strip()
        return self._filtered(items, text) if text else items

    def _all_items(self) -> list[Item]:
        answer = self._info.listings.ask("home", self._scan)
        if isinstance(answer, Listing):
            self._listing, self.status = answer, answer.fault
        else:
            self.status = "Looking for models…" if answer is None else str(answer)
        listing = self._listing
        items = [*self._download_items(), *listing.models, *server_items(self._info, listing.endpoints, self._recent)]
        names = {item.name for item in items}
        if self.start and STARTER.name in names and STARTER.name not in self.start:
            self.start = [*self.start, STARTER.name]
        return [*items, *self._suggested_items(names), *self._more_items(listing)]

    def _filtered(self, items: list[Item], text: str) -> list[Item]:
        """The rows that match, and rows for the text itself if it is an address, a path or a name on the Hub."""
        hub = None if is_path(text) else parse_hub_name(text)
        if exact := [item for item in items if item.name == str(hub or text)]:
            return exact
        found = matching(items, text)
        if is_server_address(text):
            return [*typed_address_items(self._navigator, text, _TYPED), *found]
        is_relative_path = "/" in text and not is_hub_url(text) and os.path.exists(text)  # noqa: PTH110
        if is_path(text) or is_relative_path:
            return [replace(path_item(self._navigator, self._info, user_path(text), text), group=_TYPED), *found]
        typed = [Item(name=str(hub), label=str(hub), group=_TYPED, hub=hub)] if hub else []
        if is_hub_url(text):
            return typed
        results = self._search_items(text, {item.name for item in items})
        if same := [item for item in results if hub and item.name == str(hub)]:
            typed, results = [replace(same[0], group=_TYPED)], [item for item in results if item not in same]
        # A whole id must not be taken for a listed model that merely has its letters.
        is_whole_id = "/" in text and not any(text.casefold() in item.label.casefold() for item in found)
        if is_whole_id:
            return [*typed, *found, *results]
        if same or not results:
            return [*found, *results, *typed]
        return [*found, *results]

    def _scan(self, _: Monitor) -> Listing:
        listing = Listing()
        try:
            listing.folders = added_folders()
            listing.endpoints = read_endpoints()
        except ChatuiError as error:
            listing.fault = str(error).partition(".toml: ")[2] or str(error)
        paths = [Path(name) for name in self._recent if os.path.isabs(name) and os.path.exists(name)]  # noqa: PTH110, PTH117
        trained = [path for path in paths if is_checkpoint_file(path) or is_training_run(path)]
        for model in models_on_disk([*listing.folders, *(path for path in paths if path not in trained)]):
            listing.models.append(local_item(model, "Downloaded" if model.place == HUGGING_FACE else ""))
        listing.models += [
            Item(name=str(path), label=path.name, group="Checkpoints", about=str(path)) for path in trained
        ]
        return listing

    def _download_items(self) -> Iterator[Item]:
        listed = {item.name for item in self._listing.models}
        for name in self._downloading:
            if name not in listed:
                yield Item(name=name, label=name, group="Downloading")

    def _suggested_items(self, present: set[str]) -> Iterator[Item]:
        machine = self._info.machine()
        for one in suggestions(machine, self._info.options()) if machine else [STARTER]:
            if one.name not in present:
                yield Item(
                    name=one.name,
                    label=one.name.partition("/")[2].partition("-GGUF")[0],
                    group="Suggested for this machine",
                    note=one.why,
                    about=f"From {one.name} on the Hugging Face Hub.",
                    size=one.size,
                    format=one.format,
                    licence=one.licence,
                    profile=one.profile,
                    hub=parse_hub_name(one.name),
                )

    def _more_items(self, listing: Listing) -> Iterator[Item]:
        navigator, info = self._navigator, self._info
        row = partial(Item, group=_MORE, verb="open")
        about = "Open a model's folder, a GGUF file or a checkpoint, or add a folder to this list."
        yield row(
            name="browse",
            label="Browse files…",
            note="^o",
            about=about,
            action=partial(browse, navigator, info, Path()),
        )
        about = "Any server with OpenAI's API: vLLM, SGLang, llama-server, Ollama, or a service."
        yield row(name="server", label="Add a server…", note="^n", about=about, action=partial(add_server, navigator))
        for folder in listing.folders:
            about, action = "The models in this folder are listed above.", partial(browse, navigator, info, folder)
            yield row(name=f"added {folder}", label=str(folder), about=about, added_folder=folder, action=action)

    def _search_items(self, text: str, present: set[str]) -> list[Item]:
        if len(text) < _SHORTEST_SEARCH:
            return []
        answer = self._info.search(text.partition(":")[0])
        if answer is None:
            self.status = "Searching the Hub…"
        elif isinstance(answer, ChatuiError):
            cause = answer.cause if isinstance(answer, HubUnreachable) else str(answer).rstrip(".")
            self.status = f"No Hub search: {cause}. Only what is here is listed."
        elif not answer:
            self.status = "The Hub has no chat model by that name."
        else:
            return [_repo_item(repo) for repo in answer if repo.id not in present]
        return []


def _repo_item(repo: Repo) -> Item:
    facts = ["gated" if repo.gated else "", repo.licence[:14], f"{formatting.magnitude(repo.downloads)} ↓"]
    note, hub = " · ".join(filter(None, facts)), HubName(repo.id)
    return Item(name=repo.id, label=repo.id, group="On the Hugging Face Hub", note=note, hub=hub, repo=repo)
