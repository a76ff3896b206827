"""What `--tokenizer` names: `bytes`, a file, a folder, a Hub id, or a class in the model's code."""

import os
import re
from dataclasses import replace
from pathlib import Path

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.paths import user_path
from chatui.engines.core.progress import Monitor
from chatui.engines.sources.folder import TOKENIZER_FILES
from chatui.engines.sources.hub.cache import snapshots
from chatui.engines.text.custom_tokenizer import Bytes, OwnTokenizer
from chatui.engines.text.tokenizer import Tokenizer

BYTES = "bytes"
_CALL = re.compile(r"(?:(?P<code>[^(]+):)?(?P<call>[^\W\d][\w.]*(?P<arguments>\(.*\))?)", re.DOTALL)
_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<!\.json)(?<!\.model)(?<!\.py)", re.ASCII)


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER_FILES)


def tokenizer_folder(options: LoadOptions, monitor: Monitor) -> Path | None:
    """The folder that the option stands for, downloaded if need be; `None` for the other kinds."""
    name = str(options.tokenizer).strip()
    path = user_path(name).absolute()
    if name.lower() == BYTES:
        return None
    if os.path.exists(path):  # noqa: PTH110 - `Path.exists` raises for a name that is too long.
        return path if path.is_dir() else path.parent if path.name in TOKENIZER_FILES else None
    if _as_call(name, options):
        return None
    if not _HUB_ID.fullmatch(name):
        raise ChatuiError(f"There is no tokenizer at {name}. Give bytes, a file, a folder, a Hub id or a class.")
    if cached := next(filter(has_vocabulary, snapshots(name)), None):
        return cached
    from chatui.engines.sources.hub.download import download_tokenizer

    return download_tokenizer(name, monitor)


def chosen_tokenizer(options: LoadOptions) -> Tokenizer:
    from chatui.engines.sources.tokenizer_files import parse_tokenizer, read_tokenizer

    name = str(options.tokenizer).strip()
    if name.lower() == BYTES:
        return OwnTokenizer(Bytes(), BYTES)
    if folder := tokenizer_folder(options, Monitor()):
        return read_tokenizer(folder, replace(options, tokenizer=None))
    if not os.path.exists(path := user_path(name)) and (call := _as_call(name, options)):  # noqa: PTH110
        from chatui.engines.sources.user_code import call_in, split_code

        return OwnTokenizer(call_in(split_code(call[0])[0], call[1]), name)
    try:
        return Tokenizer(parse_tokenizer(path), {})
    except ChatuiError as error:
        raise ChatuiError(
            f"{path} is not a file of the tokenizers library, or is damaged. "
            f"""For another format, name the class that reads it: --tokenizer 'CLASS("{path}")'."""
        ) from error


def _as_call(name: str, options: LoadOptions) -> tuple[str, str] | None:
    """The code, and what to call in it. A bare name in lower case, such as gpt2, is a Hub id."""
    match = _CALL.fullmatch(name)
    if not match or not (match["code"] or match["arguments"] or (options.code and name[0].isupper())):
        return None
    if not (code := match["code"] or options.code):
        raise ChatuiError(f"There is no code in which to find {name}. Give --code, or --tokenizer FILE.py:{name}.")
    return code, match["call"]
