"""The GGUF files of one repository."""

from chatui.app.tui.picker.items import Item
from chatui.app.tui.picker.views.view import PickerView, matching
from chatui.engines.formats.gguf.files import choose_gguf, gguf_models, shard_names
from chatui.engines.sources.hub.file_selection import tag_for
from chatui.engines.sources.hub.names import HubName
from chatui.engines.sources.hub.repos import Repo
from chatui.engines.sources.names import downloaded


class RepoFilesView(PickerView):
    def __init__(self, repo: Repo) -> None:
        super().__init__(repo.id)
        names, default = gguf_models(repo.files), choose_gguf(repo.files)
        self._items = []
        for name in names:
            model, note = HubName(repo.id, tag_for(name, names)), ""
            if name == default:
                self.start, note = [str(model)], "a good balance"
            if downloaded(HubName(repo.id, name)) is not None:
                note = "downloaded"
            self._items.append(
                Item(
                    name=str(model),
                    label=name,
                    group="Its files: smaller ones are faster, larger ones more accurate",
                    note=note,
                    size=sum(repo.files.get(part, 0) for part in shard_names(name)),
                    hub=model,
                    repo=repo,
                )
            )
        self._items.sort(key=lambda item: item.size)

    def find(self, query: str) -> list[Item]:
        return matching(self._items, query)
