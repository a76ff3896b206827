"""The profiles of local models. They are cached, since reading a GGUF header takes up to a tenth of a second."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from chatui.engines.core.contract import ModelSource
from chatui.engines.core.disk_cache import DiskCache, digest, files_key
from chatui.engines.core.errors import ChatuiError
from chatui.engines.formats.gguf.ollama import read_ollama_settings
from chatui.engines.planning.profile import ADAPTER_PROFILE, Profile
from chatui.engines.sources.adapters import is_adapter

VERSION = 4


def profile_of(path: Path, cache_dir: str | None = None) -> Profile:
    """Of a folder or a GGUF file. Raises `ChatuiError` if it is damaged or incomplete."""
    try:
        return ADAPTER_PROFILE if is_adapter(path) else _cached(path, cache_dir, lambda: _read(path))
    except OSError as error:
        raise ChatuiError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def named_profile(source: ModelSource, cache_dir: str | None = None) -> Profile:
    """With the context of Ollama's preset. That goes by the name, since several models may share one file."""
    return replace(profile_of(source.path, cache_dir), preset_context=read_ollama_settings(source).context or 0)


def cache_profile(path: Path, cache_dir: str | None, read: Callable[[], Profile]) -> None:
    """For a load, which has the files open anyway. It spares the picker from opening them again."""
    with suppress(ChatuiError, OSError):
        _cached(path, cache_dir, read)


def _read(path: Path) -> Profile:
    # These import numpy and tokenizers, which a list of cached profiles does not wait for.
    from chatui.engines.planning.profile_reader import from_files
    from chatui.engines.sources.model_files import files_at

    return from_files(files_at(path))


def _cached(path: Path, cache_dir: str | None, read: Callable[[], Profile]) -> Profile:
    # This file stands for the release of chatui, since another may run the model on another engine.
    files = [Path(__file__), path]
    if path.is_dir():
        files += sorted(filter(Path.is_file, path.iterdir()))
    key = files_key(files, [file.name for file in files])
    cache, name = DiskCache.named("profiles", cache_dir), f"{digest(str(path))}.v{VERSION}.json"
    with suppress(ValueError):
        saved_key, profile = msgspec.json.decode(cache.read(name) or b"", type=tuple[str, Profile])
        if saved_key == key:
            return profile
    profile = read()
    if profile.engine not in ("native", "transformers"):  # Installing or removing a package may change that.
        return profile
    with suppress(ValueError):  # A reason may quote text that is not valid Unicode.
        cache.write(name, msgspec.json.encode((key, profile)))
    return profile
