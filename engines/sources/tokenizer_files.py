"""Reading a tokenizer: from a folder, from a GGUF header, or from whatever `--tokenizer` names."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers

from chatui.engines.core.disk_cache import DiskCache, files_key
from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.core.files import damaged, read_json_object, read_text
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.paths import user_path
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.gguf.chat_settings import named_tokens
from chatui.engines.formats.gguf.header import Header
from chatui.engines.formats.gguf.vocabulary import build_tokenizer
from chatui.engines.sources.folder import TOKENIZER_FILES, has_tokenizer, has_vocabulary
from chatui.engines.sources.hub.cache import snapshots
from chatui.engines.text.custom_tokenizer import Bytes, CustomTokenizer
from chatui.engines.text.tokenizer import FastTokenizer, Tokenizer

BYTES = "bytes"
CACHE_VERSION = 2
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_TEKKEN = "tekken.json"
_TEKKEN_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}  # Mistral's library knows these without a config.
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CALL = re.compile(r"(?:(?P<code>[^(]+):)?(?P<call>[^\W\d][\w.]*(?P<arguments>\(.*\))?)", re.DOTALL)
_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<!\.json)(?<!\.model)(?<!\.py)", re.ASCII)


def folder_tokenizer(folder: Path, options: LoadOptions) -> Tokenizer:
    """Prefers tokenizer.json, which the model was trained with: AutoTokenizer can split text differently."""
    settings = {key: value for name in _SETTINGS_FILES for key, value in read_json_object(folder / name).items()}
    if (folder / _TEKKEN).exists():
        settings = _TEKKEN_TOKENS | settings
    path = folder / "tokenizer.json"
    backend = _parse(path) if path.exists() else _converted(folder, options)
    _add_declared_tokens(backend, settings.get("added_tokens_decoder"))
    spellings = {key: _spelling(value) for key, value in settings.items() if key.endswith("_token")}
    return FastTokenizer(backend, {key: text for key, text in spellings.items() if isinstance(text, str)})


def gguf_tokenizer(header: Header, options: LoadOptions) -> Tokenizer:
    return FastTokenizer(_cached([header.files[0]], lambda: build_tokenizer(header), options), named_tokens(header))


def named_tokenizer(name: str, code: str | None) -> Tokenizer:
    """`bytes`, a file of the tokenizers library, or a class in the user's code. `code` is the model's."""
    name = name.strip()
    if name.lower() == BYTES:
        return CustomTokenizer(Bytes(), BYTES)
    path = user_path(name)
    if not _exists(path) and (call := _as_call(name, code)):
        from chatui.engines.sources.user_code import call_in, split_code

        file, expression = call
        return CustomTokenizer(call_in(split_code(file)[0], expression), name)
    try:
        return FastTokenizer(_parse(path), {})
    except ChatuiError as error:
        raise ChatuiError(
            f"{path} is not a file of the tokenizers library, or is damaged. "
            f"""For another format, name the class that reads it: --tokenizer 'CLASS("{path}")'."""
        ) from error


def find_tokenizer_folder(name: str, code: str | None, monitor: Monitor) -> Path | None:
    """The folder that a tokenizer's name stands for, downloaded if need be. None for the kinds of `named_tokenizer`."""
    name = name.strip()
    path = user_path(name).absolute()
    if name.lower() == BYTES:
        return None
    if _exists(path):
        if path.is_dir():
            return path
        return path.parent if path.name in TOKENIZER_FILES else None
    if _as_call(name, code):
        return None
    if not _HUB_ID.fullmatch(name):
        raise ChatuiError(f"There is no tokenizer at {name}. Give bytes, a file, a folder, a Hub id or a class.")
    if cached := next(filter(has_vocabulary, snapshots(name)), None):
        return cached
    from chatui.engines.sources.hub.download import download_tokenizer

    return download_tokenizer(name, monitor)


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - `Path.exists` raises for a name that is too long.


def _as_call(name: str, code: str | None) -> tuple[str, str] | None:
    """The code, and what to call in it. A bare name in lower case, such as gpt2, is a Hub id."""
    match = _CALL.fullmatch(name)
    if match is None:
        return None
    is_class_in_model_code = code is not None and name[0].isupper()
    if not (match["code"] or match["arguments"] or is_class_in_model_code):
        return None
    code = match["code"] or code
    if not code:
        raise ChatuiError(f"There is no code in which to find {name}. Give --code, or --tokenizer FILE.py:{name}.")
    return code, match["call"]


def _spelling(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _parse(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise damaged(path, str(error)) from error


def _add_declared_tokens(backend: tokenizers.Tokenizer, declared: Any) -> None:
    """Fine-tuning sometimes adds tokens to tokenizer_config.json alone."""
    if not isinstance(declared, dict):
        return
    for _, token in sorted((int(index), token) for index, token in declared.items() if index.isdecimal()):
        if isinstance(text := _spelling(token), str) and backend.token_to_id(text) is None:
            flags = {flag: bool(token[flag]) for flag in _TOKEN_FLAGS if isinstance(token, dict) and flag in token}
            backend.add_tokens([tokenizers.AddedToken(text, **flags)])


def _converted(folder: Path, options: LoadOptions) -> tokenizers.Tokenizer:
    if not has_tokenizer(folder):
        raise ChatuiError(f"{folder} has no tokenizer. Copy tokenizer.json there from the model it was trained from.")
    sources = [folder / name for name in (*TOKENIZER_FILES, *_SETTINGS_FILES, "merges.txt", "added_tokens.json")]
    return _cached(sources, lambda: _convert_with_transformers(folder, options), options)


def _cached(
    sources: list[Path], convert: Callable[[], tokenizers.Tokenizer], options: LoadOptions
) -> tokenizers.Tokenizer:
    """Convert another format once, and keep the result."""
    cache = DiskCache.named("tokenizers", options.cache_dir)
    name = f"{files_key(filter(Path.exists, sources), CACHE_VERSION)}.json"
    with suppress(ChatuiError):
        return _parse(cache.folder / name)
    backend = convert()
    cache.write(name, backend.to_str().encode())
    return backend


def _convert_with_transformers(folder: Path, options: LoadOptions) -> tokenizers.Tokenizer:
    from transformers import AutoTokenizer
    from transformers.integrations.mistral import convert_tekken_tokenizer

    try:
        if (folder / _TEKKEN).exists():
            loaded = convert_tekken_tokenizer(str(folder / _TEKKEN))
            loaded.add_bos_token = True
        else:
            loaded = AutoTokenizer.from_pretrained(
                folder, local_files_only=True, trust_remote_code=options.trust_remote_code
            )
        backend = loaded.backend_tokenizer
    except Exception as error:
        reason = summary(error)
        raise ChatuiError(f"Cannot read the tokenizer in {folder} ({reason}). Put a tokenizer.json there.") from error
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise ChatuiError(f"The tokenizer in {folder} has no vocabulary. Put the model's tokenizer.json there.")
    return backend
