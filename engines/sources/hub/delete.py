"""Removing a downloaded model from the Hugging Face cache."""

import shutil
from pathlib import Path

from chatui.engines.core.errors import ChatuiError
from chatui.engines.formats.gguf.files import shards
from chatui.engines.sources.hub.cache import hub_cache_folder, repo_folder, snapshots
from chatui.engines.sources.hub.names import HubName

_WEIGHTS = (".gguf", ".safetensors", ".bin", ".pt", ".pth")


def delete_download(model: HubName, path: Path) -> None:
    """`path` is the model's folder or GGUF file. The repository's other models stay."""
    from huggingface_hub import scan_cache_dir

    folder, revisions = repo_folder(model.repo), snapshots(model.repo)
    weights = [file for revision in revisions for file in revision.rglob("*") if file.suffix.lower() in _WEIGHTS]
    if model.tag:
        within = [part.relative_to(one) for one in revisions if path.is_relative_to(one) for part in shards(path)]
        own = {revision / name for revision in revisions for name in within}
    else:
        own = {file for file in weights if file.suffix.lower() != ".gguf"}
    try:
        # The library knows which blobs other repositories share.
        cache = scan_cache_dir(hub_cache_folder())
        files = [
            file
            for repo in cache.repos
            for revision in repo.revisions
            for file in revision.files
            if file.file_path.is_relative_to(folder.resolve())
        ]
        if own.issuperset(weights):
            cache.delete_files(*files).execute()
            shutil.rmtree(folder)
        else:
            chosen = {file.parent.resolve() / file.name for file in own}
            cache.delete_files(*(file for file in files if file.file_path in chosen)).execute()
            for file in own if model.tag else (*own, *(revision / "config.json" for revision in revisions)):
                file.unlink(missing_ok=True)
    except OSError as error:
        raise ChatuiError(f"Cannot delete {folder}: {error.strerror}. Check its permissions.") from error
