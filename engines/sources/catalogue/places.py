"""Where each program keeps its models. Those folders are only read."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object, read_text
from chatui.engines.core.paths import user_path
from chatui.engines.formats.gguf.files import gguf_models
from chatui.engines.sources import ollama as ollama_files
from chatui.engines.sources.catalogue.entries import CatalogueEntry, holds_model, inspect_entry
from chatui.engines.sources.hub.cache import REPO_PREFIX, hub_cache_folder, partial_files, repo_id_of, snapshots_in
from chatui.engines.sources.hub.file_selection import tag_for

HUGGING_FACE, OLLAMA, LM_STUDIO, LLAMA_CPP, OWN = "Hugging Face", "Ollama", "LM Studio", "llama.cpp", "Your folders"
MAX_DEPTH = 4
MAX_FOLDERS = 3000
"""In one root, so that a root as wide as a home folder does not hold the list up."""
_UNFINISHED = re.compile(r"(?:downloading_)?(.*\.gguf)\.(?:part|downloadInProgress)", re.IGNORECASE)


def hugging_face() -> Iterator[CatalogueEntry]:
    return _hub_layout(hub_cache_folder(), HUGGING_FACE)


def ollama() -> Iterator[CatalogueEntry]:
    for name, manifest in ollama_files.manifests():
        model = CatalogueEntry(ollama_files.PREFIX + name, name, manifest, OLLAMA)
        try:
            if (weights := ollama_files.weights_of(manifest)) and (
                found := inspect_entry(replace(model, path=weights))
            ):
                yield found
        except (ChatuiError, OSError) as error:
            yield replace(model, fault=str(error))


def lm_studio() -> Iterator[CatalogueEntry]:
    homes = [os.environ.get("LMSTUDIO_HOME", ""), "~/.cache/lm-studio", "~/.lmstudio"]
    with suppress(ChatuiError):
        homes.insert(1, read_text(user_path("~/.lmstudio-home-pointer")))
    home = next((user_path(home) for home in homes if home.strip() and any(_listing(user_path(home)))), None)
    if home is None:
        return iter(())
    root = home / "models"
    with suppress(ChatuiError, OSError):
        root = user_path(str(read_json_object(home / "settings.json").get("downloadsFolder") or root))
    return _walk(root, LM_STUDIO)


def llama_cpp() -> Iterator[CatalogueEntry]:
    cache = "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return _walk(user_path(os.environ.get("LLAMA_CACHE") or f"{cache}/llama.cpp"), LLAMA_CPP)


def own(folders: Iterable[Path]) -> Iterator[CatalogueEntry]:
    for folder in folders:
        if folder.suffix.lower() != ".gguf":
            yield from _walk(folder, OWN)
        elif any(_listing(folder.parent)):
            found = inspect_entry(CatalogueEntry(str(folder), folder.stem, folder, OWN))
            if found and found.size:
                yield found


def _hub_layout(cache: Path, place: str) -> Iterator[CatalogueEntry]:
    """Only the cache that chatui downloads into is known by Hub ids; any other's models are known by their paths."""
    for name in _listing(cache)[0]:
        if name.startswith(REPO_PREFIX):
            best: dict[str, CatalogueEntry] = {}
            for revision in snapshots_in(cache / name):
                for model in _in_revision(repo_id_of(cache / name), revision, place):
                    earlier = best.get(model.name)
                    if earlier is None or (model.complete and not earlier.complete):
                        best[model.name] = model
            for model in best.values():
                yield model if place == HUGGING_FACE else replace(model, name=str(model.path))


def _in_revision(repo_id: str, revision: Path, place: str) -> Iterator[CatalogueEntry]:
    folders, files = _listing(revision)
    names = [*files, *(f"{folder}/{name}" for folder in folders for name in _listing(revision / folder)[1])]
    found = [inspect_entry(CatalogueEntry(repo_id, repo_id, revision, place), files)] if holds_model(files) else []
    ggufs = gguf_models(dict.fromkeys([*names, *partial_files(revision.parents[1])]))
    has_weights = any(entry and entry.size for entry in found)
    if ggufs and not has_weights:
        found = []  # A config beside GGUF files is not an unfinished download.
    for name in ggufs:
        label = f"{repo_id}:{tag_for(name, ggufs)}"
        found.append(inspect_entry(CatalogueEntry(label, label, revision / name, place)))
    return filter(None, found)


def _walk(root: Path, place: str) -> Iterator[CatalogueEntry]:
    queue = [(Path(os.path.realpath(root)), 0)]
    seen: set[Path] = set()
    for folder, depth in queue:
        if folder in seen or len(seen) >= MAX_FOLDERS:
            continue
        seen.add(folder)
        folders, files = _listing(folder)
        if any(name.startswith(REPO_PREFIX) for name in folders):
            yield from _hub_layout(folder, place)
        label = folder.name if depth < 2 else f"{folder.parent.name}/{folder.name}"
        found = [inspect_entry(CatalogueEntry(str(folder), label, folder, place), files)] if holds_model(files) else []
        found = [model for model in found if model and (model.size or model.fault)]
        unfinished = [match[1] for match in map(_UNFINISHED.fullmatch, files) if match]
        for path in (folder / name for name in gguf_models([*files, *unfinished])):
            found.append(inspect_entry(CatalogueEntry(str(path), re.sub(r"-0+1-of-\d+$", "", path.stem), path, place)))
        yield from filter(None, found)
        if depth < MAX_DEPTH:
            inner = (folder / name for name in folders if not name.startswith((".", REPO_PREFIX)))
            queue += [(Path(os.path.realpath(path)) if path.is_symlink() else path, depth + 1) for path in inner]


def _listing(folder: Path) -> tuple[list[str], list[str]]:
    """The folders and the files in a folder; nothing if it cannot be read."""
    folders: list[str] = []
    files: list[str] = []
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.is_dir():
                    folders.append(entry.name)
                elif entry.is_file():
                    files.append(entry.name)
    return folders, files
