"""The picker's first list: this machine, the user's servers, suggestions and the Hub."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from chatui.app import formatting
from chatui.app.tui.picker.items import Item, local_item
from chatui.app.tui.picker.views import servers
from chatui.app.tui.picker.views.folder import FolderView, path_item
from chatui.app.tui.picker.views.view import View, is_path, matching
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
from chatui.engines.sources.training_runs import holds_series, is_checkpoint_file

if TYPE_CHECKING:
    from chatui.app.tui.picker.dialog import ModelPicker

_FIRST_LOOK_S = 0.4
_SHORTEST_SEARCH = 2
_TYPED, _MORE = "As typed", "More"


@dataclass
class Listing:
    models: list[Item] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    endpoints: list[Endpoint] = field(default_factory=list)
    fault: str = ""


class Everything(View):
    placeholder = "Filter, search Hugging Face, or paste a link or a path"

    def __init__(self, picker: ModelPicker, title: str) -> None:
        super().__init__(picker, title)
        self._recent = picker.session.store.memory.recent_models()
        self._listing = Listing()
        self.start = [picker.downloads.just_finished, *self._recent]
        self.look_again()

    def look_again(self) -> None:
        """A slow disk holds the screen up only for a moment."""
        self.knowledge.listings.forget("everything")
        self.knowledge.listings.ask("everything", self._look)
        self.knowledge.listings.wait(_FIRST_LOOK_S)

    def find(self, query: str) -> list[Item]:
        answer, text = self.knowledge.listings.ask("everything", self._look), query.strip()
        listing = self._listing = answer if isinstance(answer, Listing) else self._listing
        self.status = listing.fault if isinstance(answer, Listing) else str(answer or "Looking for models…")
        items = [*self._downloading(), *listing.models, *servers.items(self.picker, listing.endpoints, self._recent)]
        if STARTER.name not in self.start and self.start and any(item.name == STARTER.name for item in items):
            self.start = [*self.start, STARTER.name]
        items += self._suggested({item.name for item in items})
        items += self._more(listing)
        if not text:
            return items
        hub = None if is_path(text) else parse_hub_name(text)
        if exact := [item for item in items if item.name == str(hub or text)]:
            return exact
        found = matching(items, text)
        if is_server_address(text):
            return [*servers.typed(self.picker, text, _TYPED), *found]
        if is_path(text) or (not is_hub_url(text) and "/" in text and os.path.exists(text)):  # noqa: PTH110
            return [replace(path_item(self.picker, user_path(text), text), group=_TYPED), *found]
        typed = [Item(name=str(hub), label=str(hub), group=_TYPED, hub=hub)] if hub else []
        if is_hub_url(text):
            return typed
        # A whole id must not be taken for a listed model that merely has its letters.
        is_whole_id = "/" in text and not any(text.casefold() in item.label.casefold() for item in found)
        results = self._searched(text, {item.name for item in items})
        if same := [item for item in results if hub and item.name == str(hub)]:
            typed, results = [replace(same[0], group=_TYPED)], [item for item in results if item not in same]
        return [*typed, *found, *results] if is_whole_id else [*found, *results, *typed * (bool(same) or not results)]

    def _look(self, _: Monitor) -> Listing:
        listing = Listing()
        try:
            listing.folders = added_folders()
            listing.endpoints = read_endpoints()
        except ChatuiError as error:
            listing.fault = str(error).partition(".toml: ")[2] or str(error)
        paths = [Path(name) for name in self._recent if os.path.isabs(name) and os.path.exists(name)]  # noqa: PTH110, PTH117
        trained = [path for path in paths if is_checkpoint_file(path) or holds_series(path)]
        for model in models_on_disk([*listing.folders, *(path for path in paths if path not in trained)]):
            listing.models.append(local_item(model, "Downloaded" if model.place == HUGGING_FACE else ""))
        listing.models += [
            Item(name=str(path), label=path.name, group="Checkpoints", about=str(path)) for path in trained
        ]
        return listing

    def _downloading(self) -> Iterator[Item]:
        listed = {item.name for item in self._listing.models}
        for name in self.picker.downloads.running.keys() - listed:
            yield Item(name=name, label=name, group="Downloading")

    def _suggested(self, present: set[str]) -> Iterator[Item]:
        machine = self.knowledge.machine()
        for one in suggestions(machine, self.knowledge.options()) if machine else [STARTER]:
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

    def _more(self, listing: Listing) -> Iterator[Item]:
        def browse(folder: Path) -> None:
            self.picker.enter(FolderView(self.picker, folder))

        row = partial(Item, group=_MORE, verb="open")
        about = "Open a model's folder, a GGUF file or a checkpoint, or add a folder to this list."
        yield row(name="browse", label="Browse files…", note="^o", about=about, action=self.picker.browse)
        about = "Any server with OpenAI's API: vLLM, SGLang, llama-server, Ollama, or a service."
        yield row(name="server", label="Add a server…", note="^n", about=about, action=self.picker.add_server)
        for folder in listing.folders:
            about, action = "The models in this folder are listed above.", partial(browse, folder)
            yield row(name=f"added {folder}", label=str(folder), about=about, added_folder=folder, action=action)

    def _searched(self, text: str, present: set[str]) -> list[Item]:
        if len(text) < _SHORTEST_SEARCH:
            return []
        answer = self.knowledge.search(text.partition(":")[0])
        if answer is None:
            self.status = "Searching the Hub…"
        elif isinstance(answer, ChatuiError):
            cause = answer.cause if isinstance(answer, HubUnreachable) else str(answer).rstrip(".")
            self.status = f"No Hub search: {cause}. Only what is here is listed."
        elif not answer:
            self.status = "The Hub has no chat model by that name."
        else:
            return [_result(repo) for repo in answer if repo.id not in present]
        return []


def _result(repo: Repo) -> Item:
    facts = ["gated" * repo.gated, repo.licence[:14], f"{formatting.magnitude(repo.downloads)} ↓"]
    note, hub = " · ".join(filter(None, facts)), HubName(repo.id)
    return Item(name=repo.id, label=repo.id, group="On the Hugging Face Hub", note=note, hub=hub, repo=repo)
