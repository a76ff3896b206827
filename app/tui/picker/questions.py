"""What the picker asks before it does something costly or final."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from textual.widget import Widget

from chatui.app import formatting
from chatui.app.store.records import Value
from chatui.app.tui.picker.items import Item
from chatui.app.tui.toolkit.dialog import Dialog
from chatui.app.tui.toolkit.input_dialog import Question
from chatui.app.tui.toolkit.plain_text import PlainText
from chatui.engines.backends.remote.endpoints import remove_endpoint
from chatui.engines.core.errors import ChatuiError
from chatui.engines.planning.estimates import Estimate
from chatui.engines.planning.guard import settings_of
from chatui.engines.sources.catalogue.folders import remove_folder
from chatui.engines.sources.catalogue.places import HUGGING_FACE
from chatui.engines.sources.hub.delete import delete_download
from chatui.engines.sources.hub.names import HubName

if TYPE_CHECKING:
    from chatui.app.tui.picker.dialog import ModelPicker


class TooLarge(Dialog):
    def __init__(self, text: str, other: Estimate | None, go_on: Callable[[dict[str, Value]], None]) -> None:
        """`go_on` gets the settings to load with. `other` is the nearest that fits."""
        super().__init__(
            "It will not fit", [*[("enter", "use what fits", "enter")] * bool(other), ("y", "try anyway", "y")]
        )
        self._answers: dict[str, dict[str, Value]] = {"y": {"ignore_memory": True}}
        self._text, self._go_on = f"{text}\n\nChoose a smaller model, or a smaller file of this one.", go_on
        if other:
            self._text = f"{text}\n\nIt would fit in {formatting.size(other.total)} {settings_of(other)}."
            self._answers["enter"] = {"quant": quant_setting(other.quant), "context": other.context}

    def body(self) -> Iterable[Widget]:
        yield PlainText(self._text, id="question")

    def take_action(self, action: str) -> bool:
        if action not in self._answers:
            return super().take_action("escape" if action == "n" else action)
        self.close()
        self._go_on(self._answers[action])
        return True


def quant_setting(quant: str) -> str:
    """A file's own quantization is what "auto" keeps."""
    return quant if quant in ("none", "int8", "int4") else "auto"


def removal(picker: ModelPicker, item: Item) -> tuple[str, Callable[[], None]] | None:
    """What Ctrl+D does to a row, and the word for it. Other programs' files are never deleted."""

    def asking(title: str, text: str, verb: str, act: Callable[[], None]) -> tuple[str, Callable[[], None]]:
        def agreed() -> None:
            try:
                act()
                picker.start_over(in_place=True)
            except ChatuiError as error:
                picker.say(str(error))

        def ask() -> None:
            picker.app.push_screen(Question(title, text, verb, agreed))

        return verb, ask

    if item.name in picker.downloads.running:
        return "cancel", lambda: picker.downloads.cancel(item.name)
    if (model := item.local) and model.place == HUGGING_FACE:
        repo, _, tag = model.name.partition(":")
        text = (
            f"Delete {model.name} ({formatting.size(model.size)}) from the Hugging Face cache? "
            "Other programs that use it will have to download it again. Your chats stay."
        )
        return asking(
            "Delete the model", text, "delete", lambda: delete_download(HubName(repo, tag or None), model.path)
        )
    if endpoint := item.endpoint:
        text = f"Remove {endpoint.url} and its models from this list? Your chats stay."
        return asking("Remove the server", text, "remove", lambda: remove_endpoint(endpoint))
    if folder := item.added_folder:
        text = f"Stop listing the models in {folder}? No file is deleted."
        return asking("Remove the folder", text, "remove", lambda: remove_folder(folder))
    return None
