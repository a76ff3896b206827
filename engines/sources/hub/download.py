"""Fetching the files that a model needs from the Hugging Face Hub, into its shared cache."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.core.units import sizes_apart
from chatui.engines.formats.gguf.files import gguf_models
from chatui.engines.sources.hub.cache import hub_cache_folder, partial_files, repo_folder, snapshots
from chatui.engines.sources.hub.client import call_hub
from chatui.engines.sources.hub.file_selection import small_files
from chatui.engines.sources.hub.repos import Repo, look_up, with_sizes

_ABANDONED_AFTER_S = 600


def download(repo: Repo, names: list[str], monitor: Monitor) -> Path:
    """The model's folder or its first GGUF file. What has arrived survives a cancel or an error."""
    folder = _fetch(repo, names, monitor)
    return folder.joinpath(*gguf_models(names)[:1])


def download_tokenizer(repo_id: str, monitor: Monitor) -> Path:
    """A folder with the repository's config, tokenizer and chat template."""
    monitor.report(Progress(f"Looking up {repo_id}"))
    repo = look_up(repo_id, monitor)
    if not (names := [name for name in small_files(repo.files) if name != "config.json"]):
        raise ChatuiError(f"{repo_id} has no tokenizer. Name another model.")
    return _fetch(repo, names, monitor)


def _fetch(repo: Repo, names: list[str], monitor: Monitor) -> Path:
    present = next((folder for folder in snapshots(repo.id) if folder.name == repo.commit), None)
    missing = [name for name in names if not (present and (present / name).exists())]
    listed = with_sizes(repo, missing, monitor).files
    sizes = {name: listed[name] for name in missing}
    finished, total = 0, sum(sizes.values())
    _remove_abandoned(repo.id)
    begun = partial_files(repo_folder(repo.id))
    _check_space(repo.id, total - sum(begun[name].stat().st_size for name in missing if name in begun))

    def report(received: int) -> None:
        done = finished + received
        is_total_right = total > 0 and done <= total  # A mirror may not tell the sizes.
        monitor.report(Progress("Downloading", done, total if is_total_right else None, "bytes"))

    def fetch_all() -> Path:
        nonlocal finished
        from huggingface_hub import hf_hub_download

        from chatui.engines.sources.hub.blobs import fetch_blob

        for name in names:
            report(0)
            if name in sizes:
                fetch_blob(repo.id, name, report, monitor)
            path = hf_hub_download(repo.id, name, cache_dir=hub_cache_folder())  # It only links the blob.
            finished += sizes.get(name, 0)
        report(0)
        return Path(path).parents[name.count("/")]

    return call_hub(repo.id, fetch_all, monitor, wait_forever=True)


def _remove_abandoned(repo_id: str) -> None:
    """huggingface_hub's own partial files have a random part in their names, and nothing resumes them."""
    for partial in repo_folder(repo_id).glob("blobs/*.*.incomplete"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_S:
                partial.unlink()


def _check_space(repo_id: str, needed: int) -> None:
    cache = hub_cache_folder().absolute()
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    if needed > free:
        needed_size, free_size = sizes_apart(needed, free)
        raise ChatuiError(
            f"{repo_id} needs {needed_size} in {cache}, where {free_size} is free. "
            "Make room, or point HF_HUB_CACHE at another disk."
        )
