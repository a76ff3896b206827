"""The models that are already on this machine."""

from dataclasses import dataclass
from pathlib import Path

from chatui.engines.errors import ChatuiError
from chatui.engines.files import read_json_object
from chatui.engines.sources.folder import is_complete, weight_files
from chatui.engines.sources.hub_cache import REPO_PREFIX, hub_cache_folder, repo_id_of, snapshots

_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class LocalModel:
    """`size` is the bytes of weights on disk. Loading a model that is not `complete` fetches the rest."""

    name: str
    path: Path
    size: int
    complete: bool = True


def models_on_disk() -> list[LocalModel]:
    """The text-generating models in the Hugging Face cache, by name."""
    models = []
    for repo in hub_cache_folder().glob(f"{REPO_PREFIX}*"):
        try:
            model = _describe(repo_id_of(repo))
        except (ChatuiError, OSError):
            continue  # One unreadable model must not hide the others.
        if model:
            models.append(model)
    return sorted(models, key=lambda model: model.name.casefold())


def _describe(name: str) -> LocalModel | None:
    revisions = snapshots(name)
    complete = next(filter(is_complete, revisions), None)
    folder = complete or next(iter(revisions), None)
    if folder is None or not _generates_text(folder):
        return None
    size = sum(path.stat().st_size for path in weight_files(folder) if path.exists())
    return LocalModel(name, folder, size, complete is not None)


def _generates_text(folder: Path) -> bool:
    config = read_json_object(folder / "config.json")
    classes = str(config.get("architectures"))
    return any(kind in classes for kind in _GENERATING_CLASSES) and not config.get("is_encoder_decoder")
