"""Where chatui keeps its config, its data and its caches."""

import os
from pathlib import Path

import platformdirs


def user_path(text: str) -> Path:
    """A typed path, with `~` expanded. `Path.expanduser` would raise for an unknown `~name`."""
    name = text.strip().replace("\0", "␀")  # Every call on a path with a NUL would raise ValueError.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _home() -> Path | None:
    home = os.environ.get("CHATUI_HOME")
    return user_path(home) if home else None


def config_folder() -> Path:
    return _home() or platformdirs.user_config_path("chatui", appauthor=False)


def data_folder() -> Path:
    home = _home()
    return home / "data" if home else platformdirs.user_data_path("chatui", appauthor=False)


def cache_folder(override: str | None = None) -> Path:
    """The folder for all that can be rebuilt; `override` is the user's `cache_dir`."""
    if override:
        return user_path(override)
    home = _home()
    return home / "cache" if home else platformdirs.user_cache_path("chatui", appauthor=False)
