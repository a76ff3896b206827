"""Fetching the files that a model needs from the Hugging Face Hub, into its shared cache."""

import fnmatch
import io
import os
import shutil
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from chatui.engines.errors import ChatuiError
from chatui.engines.monitor import Monitor, Progress
from chatui.engines.sources.folder import WEIGHT_FILES
from chatui.engines.sources.hub_cache import hub_cache_folder, snapshots

_ANSWER_TIMEOUT_S = 15
_CHUNK_BYTES = 1 << 20
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
)
_OLDER_TOKENIZER_FILES = ("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken")


def needed_files(names: list[str], with_code: bool = False) -> list[str]:
    """One format of the weights, and what describes them. Weights come last, so a model with them all is whole."""
    names = sorted(name for name in names if "/" not in name)
    patterns = [*_SMALL_FILES, *(() if "tokenizer.json" in names else _OLDER_TOKENIZER_FILES), *["*.py"] * with_code]
    small = [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
    for single in WEIGHT_FILES:
        if single in names:
            return [*small, single]
        if (index := f"{single}.index.json") in names:
            stem, suffix = single.split(".")
            return [*small, index, *fnmatch.filter(names, f"{stem}*-of-*.{suffix}")]
    return []


def download(repo_id: str, monitor: Monitor, *, with_code: bool = False) -> Path:
    """Finished files are kept when a download is cancelled or fails, and are not fetched again."""
    os.environ.setdefault("HF_HUB_DISABLE_XET", "1")  # A Xet download cannot be cancelled through a public call.
    monitor.report(Progress(f"Looking up {repo_id}"))
    import huggingface_hub
    from huggingface_hub import constants

    constants.DOWNLOAD_CHUNK_SIZE = _CHUNK_BYTES  # Progress and cancelling happen between chunks.
    try:
        info = huggingface_hub.HfApi().model_info(repo_id, files_metadata=True, timeout=_ANSWER_TIMEOUT_S)
        listed = {file.rfilename: file.size for file in info.siblings or ()}
        names = needed_files(list(listed), with_code)
        if "config.json" not in names:
            raise ChatuiError(f"{repo_id} has no config.json with safetensors or PyTorch weights. Try another model.")
        sizes = {name: listed[name] or _asked_size(repo_id, name) for name in names}
        present = next((folder for folder in snapshots(repo_id) if folder.name == info.sha), None)
        _check_space(repo_id, sum(sizes[name] for name in names if not (present and (present / name).exists())))
        return _fetch(repo_id, sizes, monitor)
    except ChatuiError:
        raise
    except Exception as error:
        monitor.check()
        raise ChatuiError(_explain(repo_id, error)) from error


def _asked_size(repo_id: str, name: str) -> int:
    """Mirrors of the Hub may list files without their sizes."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    return get_hf_file_metadata(hf_hub_url(repo_id, name), timeout=_ANSWER_TIMEOUT_S).size or 0


def _fetch(repo_id: str, sizes: Mapping[str, int], monitor: Monitor) -> Path:
    from huggingface_hub import hf_hub_download

    finished, total = 0, sum(sizes.values())

    def report(received: int) -> None:
        done = finished + received
        monitor.report(Progress("Downloading", done, total if 0 < total >= done else None, "bytes"))

    for name, size in sizes.items():
        report(0)
        path = hf_hub_download(repo_id, name, cache_dir=hub_cache_folder(), tqdm_class=_reporting_bar(report))
        finished += size
    report(0)
    return Path(path).parent


def _reporting_bar(report: Callable[[int], None]) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *_: object, initial: int = 0, **__: object) -> None:
            super().__init__(file=io.StringIO(), disable=True)
            self._received = initial

        def update(self, n: float | None = 1) -> None:
            self._received += int(n or 0)
            report(self._received)

    Bar.monitor_interval = 0
    Bar.set_lock(threading.RLock())  # The default lock starts a process, which fails under redirected streams.
    return Bar


def _check_space(repo_id: str, needed: int) -> None:
    cache = hub_cache_folder().absolute()
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    if needed > free:
        raise ChatuiError(
            f"{repo_id} needs {needed / 1e9:.1f} GB in {cache}, where {free / 1e9:.1f} GB is free. "
            "Make room, or point HF_HUB_CACHE at another disk."
        )


def _explain(repo_id: str, error: BaseException) -> str:
    from huggingface_hub import errors, get_token

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        if get_token():
            return f"Your account has no access to {repo_id} yet. Accept its terms at https://huggingface.co/{repo_id}."
        return f"{repo_id} is a gated model. Log in with `hf auth login` or set HF_TOKEN, then try again."
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        return (
            f"There is no model named {repo_id} on the Hugging Face Hub, and no such folder. "
            "Check the name; for a private model, log in with `hf auth login`."
        )
    if status in (401, 403):
        return f"The Hub refused {repo_id} (HTTP {status}). Check the name, and your login with `hf auth whoami`."
    if status:
        return f"The Hub answered HTTP {status} for {repo_id}. Try again later."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return f"Cannot save {repo_id} in {hub_cache_folder()}: {error.strerror}. Point HF_HUB_CACHE at another folder."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo_id} is not on this machine, and HF_HUB_OFFLINE is set. Unset it to download the model."
    return (
        f"{repo_id} is not wholly on this machine, and the connection to the Hub failed ({type(error).__name__}). "
        "Check the network and try again; finished files are kept."
    )
