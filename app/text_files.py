"""Reading the text files that users attach or import."""

import json
from pathlib import Path

from chatui.app import wording
from chatui.engines.errors import ChatuiError


def read_text_file(path: Path, limit_bytes: int) -> str:
    """UTF-8, UTF-16 or UTF-32 text with its line ends made `\\n`; anything else is refused with the reason."""
    try:
        if not path.is_file():
            raise ChatuiError(f"{path} {'is not an ordinary file' if path.exists() else 'does not exist'}.")
        with path.open("rb") as file:
            too_large = path.stat().st_size > limit_bytes
            data = b"" if too_large else file.read(limit_bytes)
        if too_large:
            raise ChatuiError(
                f"{path} is too large: {wording.size(path.stat().st_size)}, "
                f"and the limit is {wording.size(limit_bytes)}."
            )
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if b"\0" not in data:
            raise ChatuiError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from error
        text = "\0"
    except (OSError, ValueError) as error:
        raise ChatuiError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    if "\0" in text:
        raise ChatuiError(f"{path} is a binary file. Only text files can be read.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
