"""The profiles of local models. Each is kept, since reading a GGUF header takes up to a tenth of a second."""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import file_stamp, replacing
from chatui.engines.core.paths import cache_folder
from chatui.engines.planning.profile import Profile
from chatui.engines.sources.adapters import is_adapter

VERSION = 1


def profile_of(path: Path, cache_dir: str | None = None) -> Profile:
    """Of a folder or a GGUF file. Raises `ChatuiError` if it is damaged or incomplete."""
    try:
        if path.is_dir() and is_adapter(path):
            return Profile(engine="its base model's")
        # Another release of chatui may run the model on another engine.
        files = [Path(__file__), path, *(sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else ())]
        stamps = [(str(file), file_stamp(file)) for file in files]
        record = cache_folder(cache_dir) / "profiles" / f"{_digest(path)}.v{VERSION}.json"
        with suppress(OSError, ValueError):
            stamp, profile = msgspec.json.decode(record.read_bytes(), type=tuple[str, Profile])
            if stamp == _digest(stamps):
                return profile
        from chatui.engines.planning.profile_reader import from_disk

        profile = from_disk(path)
    except OSError as error:
        raise ChatuiError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    with suppress(OSError, ValueError), replacing(record) as file:
        file.write(msgspec.json.encode((_digest(stamps), profile)))
    return profile


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
