"""The layout of the Hugging Face cache, read directly: importing huggingface_hub would double the start-up time."""

import os
from contextlib import suppress
from pathlib import Path

from chatui.engines.core.paths import user_path

REPO_PREFIX = "models--"
PARTIAL_SUFFIX, NAME_SUFFIX = ".incomplete", ".name"


def hub_cache_folder() -> Path:
    variables = os.environ
    home = variables.get("HF_HOME") or Path(variables.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return user_path(os.path.expandvars(folder))


def repo_id_of(repo_folder: Path) -> str:
    return repo_folder.name.removeprefix(REPO_PREFIX).replace("--", "/")


def repo_folder(repo_id: str) -> Path:
    return hub_cache_folder() / (REPO_PREFIX + repo_id.replace("/", "--"))


def partial_files(repo: Path) -> dict[str, Path]:
    """What has arrived of each unfinished file, by its name in the repository, which a note beside it holds."""
    found = {}
    for note in repo.glob(f"blobs/*{NAME_SUFFIX}"):
        with suppress(OSError):
            if (partial := note.with_suffix(PARTIAL_SUFFIX)).exists():
                found[note.read_text(encoding="utf-8", errors="replace")] = partial
    return found


def remove_partial(partial: Path) -> None:
    partial.unlink(missing_ok=True)
    partial.with_suffix(NAME_SUFFIX).unlink(missing_ok=True)


def snapshots(repo_id: str) -> list[Path]:
    return snapshots_in(repo_folder(repo_id))


def snapshots_in(repo: Path) -> list[Path]:
    """The cached revisions of a repository: that of `main` first, then the newest."""
    try:
        found = [folder for folder in (repo / "snapshots").iterdir() if folder.is_dir()]
        if len(found) < 2:
            return found
        reference = repo / "refs" / "main"
        main = reference.read_text(errors="replace").strip() if reference.exists() else None
        return sorted(found, key=lambda folder: (folder.name != main, -folder.stat().st_mtime))
    except OSError:
        return []
