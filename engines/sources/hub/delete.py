"""Removing a downloaded model from the Hugging Face cache."""

import shutil
from pathlib import Path

from chatui.engines.core.errors import ChatuiError
from chatui.engines.formats.gguf.files import is_projector, shards
from chatui.engines.sources.hub.cache import hub_cache_folder, partial_files, remove_partial, repo_folder, snapshots
from chatui.engines.sources.hub.names import HubName

_WEIGHTS = (".gguf", ".safetensors", ".bin", ".pt", ".pth")


def delete_download(model: HubName, path: Path) -> None:
    """`path` is the model's folder or GGUF file. The repository's other models stay, and its mmproj with them."""
    folder, revisions = repo_folder(model.repo), snapshots(model.repo)
    begun = {revision / name: partial for revision in revisions for name, partial in partial_files(folder).items()}
    files = [*begun, *(file for revision in revisions for file in revision.rglob("*"))]
    weights = {file for file in files if file.suffix.lower() in _WEIGHTS and not is_projector(file.name)}
    if model.tag:
        own = _shards_in_every_revision(path, revisions)
    else:
        own = {file for file in weights if file.suffix.lower() != ".gguf"}
    try:
        if own >= weights:
            _delete_blobs(folder, None)
            shutil.rmtree(folder)
            return
        _delete_blobs(folder, own)
        if not model.tag:  # A config left behind would look like an unfinished download.
            own |= {revision / "config.json" for revision in revisions}
        for file in own:
            if file in begun:
                remove_partial(begun[file])
            else:
                file.unlink(missing_ok=True)
    except OSError as error:
        raise ChatuiError(f"Cannot delete {folder}: {error.strerror}. Check its permissions.") from error


def _shards_in_every_revision(gguf: Path, revisions: list[Path]) -> set[Path]:
    homes = [revision for revision in revisions if gguf.is_relative_to(revision)]
    names = [shard.relative_to(home) for home in homes for shard in shards(gguf)]
    return {revision / name for revision in revisions for name in names}


def _delete_blobs(folder: Path, only: set[Path] | None) -> None:
    """Those of the files in `only`, or of the whole repository. huggingface_hub knows which blobs are shared."""
    from huggingface_hub import scan_cache_dir

    cache = scan_cache_dir(hub_cache_folder())
    cached = [file for repo in cache.repos for revision in repo.revisions for file in revision.files]
    files = [file for file in cached if file.file_path.is_relative_to(folder.resolve())]
    if only is not None:
        wanted = {file.parent.resolve() / file.name for file in only}
        files = [file for file in files if file.file_path in wanted]
    cache.delete_files(*files).execute()
