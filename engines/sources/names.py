"""From a name that is not a path to a model on disk: one of Ollama's, or one from the Hub."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from chatui.engines.core.contract import ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.gguf.files import gguf_in, projectors_for, tag_of
from chatui.engines.sources import adapters
from chatui.engines.sources.folder import is_complete
from chatui.engines.sources.hub.cache import snapshots
from chatui.engines.sources.hub.names import HubName, parse_hub_name
from chatui.engines.sources.ollama import find_ollama_model
from chatui.engines.sources.training_runs import is_training_run

if TYPE_CHECKING:  # A model on disk does not wait for the Hub client to import.
    from chatui.engines.sources.hub.repos import Repo

# Called before a model's first download, with the files to fetch. It raises `ChatuiError` to stop that.
DownloadCheck = Callable[[HubName, "Repo", list[str]], None]


class PartOfAName(Exception):
    """Its argument is the whole name, which may be a path."""


def find_named(
    name: str, monitor: Monitor, *, with_code: bool = False, check: DownloadCheck | None = None, or_part: bool = False
) -> ModelSource:
    """Only a Hub model that is not wholly in the cache needs the network.

    With `or_part`, a name that no model has may be a part of a local one's. `PartOfAName` then gives the whole.
    """
    if source := find_ollama_model(name):
        return source
    model = parse_hub_name(name)
    path = model and (_cached_trainer_output(model) or downloaded(model))
    if or_part and path is None and (whole := _completed(name, model, monitor)):
        raise PartOfAName(whole)
    if model is None:
        raise ChatuiError(f"There is no file or folder at {name}. Check the path, or give a Hub id (OWNER/NAME).")
    if path is None:
        path = _download(model, monitor, with_code, check)
    elif with_code and _lacks_code(path):
        path = _download(model, monitor, with_code, None)
    return ModelSource(full_name(model, path), path)


def download_projector(model: HubName, gguf: Path, monitor: Monitor) -> None:
    """For a GGUF file that was downloaded without its mmproj file, if its revision is still the latest."""
    from chatui.engines.sources.hub.download import download
    from chatui.engines.sources.hub.repos import look_up

    repo = look_up(model.repo, monitor)
    if repo.commit in gguf.parts and (names := projectors_for(gguf.name, repo.files)):
        download(repo, names[:1], monitor)


def downloaded(model: HubName) -> Path | None:
    """The model's folder or GGUF file, if it is wholly in the cache."""
    revisions = snapshots(model.repo)
    has_config = any((revision / "config.json").exists() for revision in revisions)
    if has_config and not model.tag:
        return next(filter(is_complete, revisions), None)
    return next(filter(None, (gguf_in(revision, model.tag) for revision in revisions)), None)


def full_name(model: HubName, path: Path) -> str:
    """One name for each model, however it was asked for, so that its settings and its chats stay with it."""
    if path.is_dir():
        return model.repo
    short = HubName(model.repo, tag_of(path.name))
    return str(short if downloaded(short) == path else HubName(model.repo, model.tag or path.name))


def _completed(part: str, as_hub_name: HubName | None, monitor: Monitor) -> str | None:
    """The Hub is asked first, since `gpt2` is a model there and also a part of `distilgpt2`."""
    from chatui.engines.sources.partial_names import local_names, only_match

    if part.startswith(("/", ".", "~")) or not local_names(part):
        return None
    if as_hub_name:
        from chatui.engines.sources.hub.client import HubUnreachable, NotOnTheHub
        from chatui.engines.sources.hub.repos import look_up

        try:
            look_up(as_hub_name.repo, monitor)
        except (NotOnTheHub, HubUnreachable) as error:
            if isinstance(error, HubUnreachable) and "/" in part:  # With an owner, it is likely to be a whole name.
                raise
        else:
            return None
    return only_match(part)


def _download(model: HubName, monitor: Monitor, with_code: bool, check: DownloadCheck | None) -> Path:
    from chatui.engines.sources.hub.download import download
    from chatui.engines.sources.hub.repos import look_up, plan_download

    monitor.report(Progress(f"Looking up {model.repo}"))
    repo, names = plan_download(model, look_up(model.repo, monitor), with_code, monitor)
    if check:
        check(model, repo, names)
    return download(repo, names, monitor)


def _cached_trainer_output(model: HubName) -> Path | None:
    """A downloaded adapter, or a repository of checkpoints."""
    if model.tag:
        return None
    for revision in snapshots(model.repo):
        has_adapter_weights = any((revision / name).exists() for name in adapters.WEIGHT_FILES)
        if is_training_run(revision) or (adapters.is_adapter(revision) and has_adapter_weights):
            return revision
    return None


def _lacks_code(path: Path) -> bool:
    if not path.is_dir() or any(path.glob("*.py")):
        return False
    return is_complete(path) and "auto_map" in read_json_object(path / "config.json")
