"""From a name that is no path to a model on disk: one of Ollama's, or one from the Hub."""

from pathlib import Path

from chatui.engines.core.contract import ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.gguf.files import gguf_in, tag_of
from chatui.engines.sources.folder import is_complete
from chatui.engines.sources.hub.cache import snapshots
from chatui.engines.sources.hub.names import HubName, parse_hub_name
from chatui.engines.sources.ollama import find_ollama_model


def find_named(name: str, monitor: Monitor, *, with_code: bool = False) -> ModelSource:
    """The network is used only for a Hub model that is not wholly on disk."""
    if found := find_ollama_model(name):
        return ModelSource(*found)
    if (model := parse_hub_name(name)) is None:
        raise ChatuiError(f"There is no file or folder at {name}. Check the path, or give a Hub id (OWNER/NAME).")
    path = downloaded(model)
    if path is None or (with_code and _lacks_code(path)):
        from chatui.engines.sources.hub.download import download

        path = download(model, monitor, with_code=with_code)
    return ModelSource(full_name(model, path), path)


def downloaded(model: HubName) -> Path | None:
    """The model's folder or GGUF file, if it is wholly in the cache."""
    revisions = snapshots(model.repo)
    folder = None if model.tag else next(filter(is_complete, revisions), None)
    if folder or (not model.tag and any((revision / "config.json").exists() for revision in revisions)):
        return folder
    return next(filter(None, (gguf_in(revision, model.tag) for revision in revisions)), None)


def full_name(model: HubName, path: Path) -> str:
    """One name for each model, however it was asked for, so that its settings and its chats stay with it."""
    if path.is_dir():
        return model.repo
    short = HubName(model.repo, tag_of(path.name))
    return str(short if downloaded(short) == path else HubName(model.repo, model.tag or path.name))


def _lacks_code(path: Path) -> bool:
    return path.is_dir() and "auto_map" in read_json_object(path / "config.json") and not any(path.glob("*.py"))
