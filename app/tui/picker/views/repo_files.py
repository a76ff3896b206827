"""The GGUF files of one repository."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chatui.app.tui.picker.items import Item
from chatui.app.tui.picker.views.view import View, matching
from chatui.engines.formats.gguf.files import choose_gguf, gguf_models, shard_names
from chatui.engines.sources.hub.file_selection import tag_for
from chatui.engines.sources.hub.names import HubName
from chatui.engines.sources.hub.repos import Repo
from chatui.engines.sources.names import downloaded

if TYPE_CHECKING:
    from chatui.app.tui.picker.dialog import ModelPicker


class RepoFiles(View):
    def __init__(self, picker: ModelPicker, repo: Repo) -> None:
        super().__init__(picker, repo.id)
        names, usual = gguf_models(repo.files), choose_gguf(repo.files)
        self._items = []
        for name in names:
            model = HubName(repo.id, tag_for(name, names))
            is_here = downloaded(HubName(repo.id, name)) is not None
            self._items.append(
                Item(
                    name=str(model),
                    label=name,
                    group="Its files: the smaller are faster, the larger more exact",
                    note="downloaded" if is_here else "a good balance" * (name == usual),
                    size=sum(repo.files.get(part, 0) for part in shard_names(name)),
                    hub=model,
                    repo=repo,
                )
            )
            self.start = [str(model)] if name == usual else self.start
        self._items.sort(key=lambda item: item.size)

    def find(self, query: str) -> list[Item]:
        return matching(self._items, query)
