"""What the picker asks before it does something costly or final."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from chatui.app import formatting
from chatui.app.store.records import Value
from chatui.app.tui.picker.items import Item
from chatui.app.tui.toolkit.input_dialog import Question
from chatui.engines.backends.remote.endpoints import remove_endpoint
from chatui.engines.planning.guard import settings_of
from chatui.engines.planning.plan import Plan
from chatui.engines.sources.catalogue.folders import remove_folder
from chatui.engines.sources.catalogue.places import HUGGING_FACE
from chatui.engines.sources.hub.delete import delete_download
from chatui.engines.sources.hub.names import HubName


def too_large(problem: str, alternative: Plan | None, load: Callable[[dict[str, Value]], None]) -> Question:
    """`alternative` is the nearest choice that fits. `load` gets the settings that the user agrees to."""
    answers = [("y", "try anyway", partial(load, {"ignore_memory": True}))]
    advice = "Choose a smaller model, or a smaller file of this one."
    if alternative:
        settings: dict[str, Value] = {"quant": quant_setting(alternative.quant), "context": alternative.context}
        answers.insert(0, ("enter", "use what fits", partial(load, settings)))
        advice = f"It would fit in {formatting.size(alternative.total)} {settings_of(alternative)}."
    return Question("It will not fit", f"{problem}\n\n{advice}", answers)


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
