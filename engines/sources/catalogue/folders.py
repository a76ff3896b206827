"""The folders that the user has added: `folders` in the config file's `[models]` table."""

from pathlib import Path

from chatui.engines.core.config_file import config_file, editing_table, misconfigured, read_table
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import user_path


def added_folders() -> list[Path]:
    return [_absolute(text) for text in _written()]


def add_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise ChatuiError(f"There is no folder at {folder}. Check the path.")
    if folder.absolute() not in added_folders():
        _write([*_written(), str(folder.absolute())])


def remove_folder(folder: Path) -> None:
    _write([text for text in _written() if _absolute(text) != folder])


def _absolute(text: str) -> Path:
    """A relative path starts beside the config file, so that it means the same wherever chatui is started."""
    return config_file().parent.absolute() / user_path(text)


def _written() -> list[str]:
    table = read_table("models")
    if unknown := table.keys() - {"folders"}:
        raise misconfigured(f"[models] has no setting {min(unknown)!r}. Did you mean 'folders'?")
    folders = table.get("folders", [])
    folders = [folders] if isinstance(folders, str) else folders
    if not isinstance(folders, list) or not all(isinstance(text, str) for text in folders):
        raise misconfigured('folders must be a list of paths, such as ["~/models"].')
    return [text for text in folders if text.strip()]


def _write(folders: list[str]) -> None:
    with editing_table("models") as table:
        if folders:
            table["folders"] = folders
        else:
            table.pop("folders", None)
