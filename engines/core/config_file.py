"""Reading config.toml, and changing its tables with the user's comments kept."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_text, replacing
from chatui.engines.core.paths import config_folder
from chatui.engines.core.toml import parse_toml

MAX_BYTES = 2_000_000


def config_file() -> Path:
    return config_folder() / "config.toml"


def misconfigured(cause: str) -> ChatuiError:
    return ChatuiError(f"{config_file()}: {cause}")


def read_document() -> dict[str, Any]:
    try:
        return parse_toml(_text())
    except ValueError as error:
        raise misconfigured(f"it is not valid TOML ({error}). Correct it, or move the file away.") from error


def read_table(name: str) -> dict[str, Any]:
    document = read_document()
    table = document.get(_key_as_written(name, document), {})
    if not isinstance(table, dict):
        raise misconfigured(f"{name} must be a table, under a line such as [{name}].")
    return table


@contextmanager
def editing_table(name: str) -> Iterator[MutableMapping[str, Any]]:
    """Changes are written back, with the user's comments and layout kept."""
    import tomlkit

    read_table(name)
    document = tomlkit.parse(_text())
    name = _key_as_written(name, document)
    yield document.setdefault(name, tomlkit.table())
    if not document[name]:
        del document[name]
    try:
        with replacing(config_file().resolve()) as file:  # The file may be a link into the user's dotfiles.
            file.write(tomlkit.dumps(document).encode(errors="replace"))
    except OSError as error:
        raise ChatuiError(f"Cannot write {config_file()}: {error.strerror}. Check its permissions.") from error


def _text() -> str:
    return read_text(config_file(), MAX_BYTES) if config_file().exists() else ""


def _key_as_written(name: str, document: MutableMapping[str, Any]) -> str:
    return next((key for key in document if key.strip().lower() == name), name)
