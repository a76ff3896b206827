"""What the picker asks before it does something costly or final."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from textual.widget import Widget

from chatui.app import formatting
from chatui.app.store.records import Value
from chatui.app.tui.picker.items import Item
from chatui.app.tui.toolkit.dialog import Dialog, PlainText
from chatui.engines.backends.remote.endpoints import remove_endpoint
from chatui.engines.planning.guard import settings_of
from chatui.engines.planning.plan import Plan
from chatui.engines.sources.catalogue.folders import remove_folder
from chatui.engines.sources.catalogue.places import HUGGING_FACE
from chatui.engines.sources.hub.delete import delete_download
from chatui.engines.sources.hub.names import HubName


class TooLargeDialog(Dialog):
    def __init__(self, problem: str, alternative: Plan | None, load: Callable[[dict[str, Value]], None]) -> None:
        """`alternative` is the nearest choice that fits. `load` gets the settings that the user agrees to."""
        hints = [("y", "try anyway", "y")]
        answers: dict[str, dict[str, Value]] = {"y": {"ignore_memory": True}}
        advice = "Choose a smaller model, or a smaller file of this one."
        if alternative:
            hints.insert(0, ("enter", "use what fits", "enter"))
            answers["enter"] = {"quant": quant_setting(alternative.quant), "context": alternative.context}
            advice = f"It would fit in {formatting.size(alternative.total)} {settings_of(alternative)}."
        super().__init__("It will not fit", hints)
        self._text = f"{problem}\n\n{advice}"
        self._answers = answers
        self._load = load

    def body(self) -> Iterable[Widget]:
        yield PlainText(self._text, id="question")

    def take_action(self, action: str) -> bool:
        if action not in self._answers:
            return super().take_action("escape" if action == "n" else action)
        self.close()
        self._load(self._answers[action])
        return True


def quant_setting(quant: str) -> str:
    """A file's own quantization, such as Q4_K_M, is asked for as "auto"."""
    return quant if quant in ("none", "int8", "int4") else "auto"


class Removal(NamedTuple):
    title: str
    question: str
    verb: str
    run: Callable[[], None]


def removal_of(item: Item) -> Removal | None:
    """What Ctrl+D does to a row. Other programs' files are never deleted."""
    if (model := item.local) and model.place == HUGGING_FACE:
        repo, _, tag = model.name.partition(":")
        name = HubName(repo, tag or None)
        question = (
            f"Delete {model.name} ({formatting.size(model.size)}) from the Hugging Face cache? "
            "Other programs that use it will have to download it again. Your chats stay."
        )
        return Removal("Delete the model", question, "delete", lambda: delete_download(name, model.path))
    if endpoint := item.endpoint:
        question = f"Remove {endpoint.url} and its models from this list? Your chats stay."
        return Removal("Remove the server", question, "remove", lambda: remove_endpoint(endpoint))
    if folder := item.added_folder:
        question = f"Stop listing the models in {folder}? No file is deleted."
        return Removal("Remove the folder", question, "remove", lambda: remove_folder(folder))
    return None
