"""The file browser."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from chatui.app.tui.picker.items import Item, local_item
from chatui.app.tui.picker.model_info import ModelInfo
from chatui.app.tui.picker.views.code import open_checkpoint
from chatui.app.tui.picker.views.view import FIRST_SCAN_WAIT_S, Navigator, PickerView, is_path, matching
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import user_path
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.gguf.files import gguf_models, is_gguf
from chatui.engines.sources.catalogue.entries import CatalogueEntry, holds_model, inspect_entry
from chatui.engines.sources.catalogue.folders import add_folder
from chatui.engines.sources.training_runs import is_checkpoint_file, is_training_run, list_checkpoints

MAX_ENTRIES = 5000


class FolderView(PickerView):
    placeholder = "Filter, or type a path"

    def __init__(self, navigator: Navigator, info: ModelInfo, folder: Path, came_from: Path | None = None) -> None:
        folder, home = Path(os.path.realpath(folder)), user_path("~")
        super().__init__(f"~/{folder.relative_to(home)}" if home in folder.parents else str(folder))
        self._navigator = navigator
        self._info = info
        self._folder = folder
        self.start = [str(came_from)]
        info.listings.ask(folder, self._scan)
        info.listings.wait(FIRST_SCAN_WAIT_S)

    def find(self, query: str) -> list[Item]:
        text = query.strip()
        if is_path(text) or "/" in text:
            return [self._item(self._folder / user_path(text), text)]
        answer = self._info.listings.ask(self._folder, self._scan)
        if isinstance(answer, list):
            entries, self.status = answer, "" if answer else "No models or folders here."
        else:
            entries, self.status = [], "Reading…" if answer is None else str(answer)
        if any(item.verb == "load" for item in entries):
            entries = self._with_training_figures(entries)
        return matching(entries, text) if text else [*entries, *self._more_items()]

    def _more_items(self) -> Iterator[Item]:
        folder = self._folder
        if folder != folder.parent:
            go_up = partial(browse, self._navigator, self._info, folder.parent, folder)
            yield Item(name="..", label="../", group="More", verb="go up", action=go_up)
        label = "Add this folder to the list…"
        about = "The models in this folder and below it will be listed with the rest."
        yield Item(name="add", label=label, group="More", about=about, verb="add", action=self._add)

    def _add(self) -> None:
        add_folder(self._folder)
        self._navigator.go_home()

    def _item(self, path: Path, label: str) -> Item:
        return path_item(self._navigator, self._info, path, label)

    def _scan(self, _: Monitor) -> list[Item]:
        try:
            paths = sorted(self._folder.iterdir(), key=lambda path: path.name.casefold())
        except OSError as error:
            raise ChatuiError(f"Cannot read this folder: {error.strerror}.") from error
        paths = [path for path in paths if not path.name.startswith(".")]
        ggufs = set(gguf_models(path.name for path in paths))
        shown = [path for path in paths if path.name in ggufs or is_checkpoint_file(path) or os.path.isdir(path)]  # noqa: PTH112
        items = [self._item(path, path.name) for path in shown[:MAX_ENTRIES]]
        items.sort(key=lambda item: item.verb == "open")  # Models come before folders.
        itself = self._item(self._folder, f"This folder: {self._folder.name}")
        return [itself, *items] if itself.local else items

    def _with_training_figures(self, entries: list[Item]) -> list[Item]:
        folder = self._folder
        checkpoints = self._info.listings.ask(("checkpoints", folder), lambda _: list_checkpoints(folder))
        if not isinstance(checkpoints, list) or not checkpoints:
            return entries
        saved = {str(one.path): one for one in checkpoints}
        self.start = [str(checkpoints[0].path)]
        return [
            replace(item, note=one.summary, size=one.size, about=one.fault or "")
            if (one := saved.get(item.name))
            else item
            for item in entries
        ]


def path_item(navigator: Navigator, info: ModelInfo, path: Path, label: str) -> Item:
    """A model to load, or a folder to look into."""
    with suppress(OSError, ValueError):
        if path.is_dir():
            folder, names = path.resolve(), os.listdir(path)  # noqa: PTH208
            is_model = holds_model(names) and not is_training_run(folder)
            if (
                is_model
                and (model := inspect_entry(CatalogueEntry(str(folder), label, folder, ""), names))
                and model.size
            ):
                is_training_step = folder.name.startswith("checkpoint-")
                return replace(local_item(model), verb="load" if is_training_step else "")
            action = partial(browse, navigator, info, folder)
            return Item(name=str(folder), label=f"{label.rstrip('/')}/", verb="open", action=action)
        file = path.parent.resolve() / path.name
        if is_gguf(file) and (model := inspect_entry(CatalogueEntry(str(file), label, file, ""))):
            return local_item(model)
        if is_checkpoint_file(file):
            action = partial(open_checkpoint, navigator, info, file)
            return Item(
                name=str(file), label=label, size=file.stat().st_size, format="PyTorch", verb="load", action=action
            )
        if file.exists():
            return Item(name=str(file), label=label)
    return Item(name=label, label=label, about="Nothing can be read at this path.")


def browse(navigator: Navigator, info: ModelInfo, folder: Path, came_from: Path | None = None) -> None:
    navigator.enter(FolderView(navigator, info, folder, came_from))
