"""The file browser."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from chatui.app.tui.picker.items import Item, local_item
from chatui.app.tui.picker.views.code import open_checkpoint
from chatui.app.tui.picker.views.view import View, is_path, matching
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import user_path
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.gguf.files import gguf_models, is_gguf
from chatui.engines.sources.catalogue.entries import LocalModel, holds_model, looked_at
from chatui.engines.sources.catalogue.folders import add_folder
from chatui.engines.sources.training_runs import holds_series, is_checkpoint_file, list_series

if TYPE_CHECKING:
    from chatui.app.tui.picker.dialog import ModelPicker

MAX_ENTRIES = 5000
_FIRST_LOOK_S = 0.4


class FolderView(View):
    placeholder = "Filter, or type a path"

    def __init__(self, picker: ModelPicker, folder: Path, came_from: Path | None = None) -> None:
        self._folder = folder = Path(os.path.realpath(folder))
        home = user_path("~")
        super().__init__(picker, f"~/{folder.relative_to(home)}" if home in folder.parents else str(folder))
        self.start = [str(came_from)]
        self.knowledge.listings.ask(folder, self._look)
        self.knowledge.listings.wait(_FIRST_LOOK_S)

    def find(self, query: str) -> list[Item]:
        picker, folder, text = self.picker, self._folder, query.strip()
        if is_path(text) or "/" in text:
            return [path_item(picker, folder / user_path(text), text)]
        answer = self.knowledge.listings.ask(folder, self._look)
        entries = answer if isinstance(answer, list) else []
        self.status = "" if entries else "Reading…" if answer is None else str(answer or "No models or folders here.")
        if any(item.verb == "load" for item in entries):
            entries = self._with_training_figures(entries)
        if text:
            return matching(entries, text)
        up = partial(_browse, picker, folder.parent, folder)
        about = "The models in this folder and below it will be listed with the rest."
        return [
            *entries,
            *[Item(name="..", label="../", group="More", verb="go up", action=up)] * (folder != folder.parent),
            Item(
                name="add",
                label="Add this folder to the list…",
                group="More",
                about=about,
                verb="add",
                action=self._add,
            ),
        ]

    def _add(self) -> None:
        add_folder(self._folder)
        self.picker.start_over()

    def _look(self, _: Monitor) -> list[Item]:
        try:
            paths = sorted(self._folder.iterdir(), key=lambda path: path.name.casefold())
        except OSError as error:
            raise ChatuiError(f"Cannot read this folder: {error.strerror}.") from error
        paths = [path for path in paths if not path.name.startswith(".")]
        ggufs = set(gguf_models(path.name for path in paths))
        shown = [path for path in paths if path.name in ggufs or is_checkpoint_file(path) or os.path.isdir(path)]  # noqa: PTH112
        items = [path_item(self.picker, path, path.name) for path in shown[:MAX_ENTRIES]]
        itself = path_item(self.picker, self._folder, f"This folder: {self._folder.name}")
        return [*[itself] * bool(itself.local), *sorted(items, key=lambda item: item.verb == "open")]

    def _with_training_figures(self, entries: list[Item]) -> list[Item]:
        folder = self._folder
        series = self.knowledge.listings.ask(("series", folder), lambda _: list_series(folder))
        if not isinstance(series, list) or not series:
            return entries
        saved = {str(one.path): one for one in series}
        self.start = [str(series[0].path)]
        return [
            replace(item, note=one.summary, size=one.size, about=one.fault or "")
            if (one := saved.get(item.name))
            else item
            for item in entries
        ]


def path_item(picker: ModelPicker, path: Path, label: str) -> Item:
    """A model to load, or a folder to look into."""
    with suppress(OSError, ValueError):
        if path.is_dir():
            folder, names = path.resolve(), os.listdir(path)  # noqa: PTH208
            is_model = holds_model(names) and not holds_series(folder)
            if is_model and (model := looked_at(LocalModel(str(folder), label, folder, ""), names)) and model.size:
                return replace(local_item(model), verb="load" * folder.name.startswith("checkpoint-"))
            return Item(
                name=str(folder), label=f"{label.rstrip('/')}/", verb="open", action=partial(_browse, picker, folder)
            )
        file = path.parent.resolve() / path.name
        if is_gguf(file) and (model := looked_at(LocalModel(str(file), label, file, ""))):
            return local_item(model)
        if is_checkpoint_file(file):
            action = partial(open_checkpoint, picker, file)
            return Item(
                name=str(file), label=label, size=file.stat().st_size, format="PyTorch", verb="load", action=action
            )
        if file.exists():
            return Item(name=str(file), label=label)
    return Item(name=label, label=label, about="There is nothing that can be read at this path.")


def _browse(picker: ModelPicker, folder: Path, came_from: Path | None = None) -> None:
    picker.enter(FolderView(picker, folder, came_from))
