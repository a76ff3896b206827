"""Reading a tokenizer from a model's folder or GGUF file."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers

from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.core.files import damaged, file_stamp, read_json_object, read_text, replacing
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.paths import cache_folder
from chatui.engines.formats.gguf.chat_settings import named_tokens
from chatui.engines.formats.gguf.header import read_gguf
from chatui.engines.formats.gguf.vocabulary import build_tokenizer
from chatui.engines.sources.folder import TOKENIZER_FILES, has_tokenizer
from chatui.engines.sources.tokenizer_choice import chosen_tokenizer
from chatui.engines.text.tokenizer import Tokenizer

CACHE_VERSION = 1
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(folder: Path, options: LoadOptions) -> Tokenizer:
    """Prefer tokenizer.json, which the model was trained with: AutoTokenizer can split text differently."""
    if options.tokenizer:
        return chosen_tokenizer(options)
    if folder.is_file():
        header = read_gguf(folder)
        return Tokenizer(_cached([header.files[0]], lambda: build_tokenizer(header), options), named_tokens(header))
    settings = {key: value for name in _SETTINGS_FILES for key, value in read_json_object(folder / name).items()}
    path = folder / "tokenizer.json"
    backend = parse_tokenizer(path) if path.exists() else _converted(folder, options)
    _add_declared_tokens(backend, settings.get("added_tokens_decoder"))
    spellings = {key: _spelling(value) for key, value in settings.items() if key.endswith("_token")}
    return Tokenizer(backend, {key: text for key, text in spellings.items() if isinstance(text, str)})


def _spelling(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def parse_tokenizer(path: Path) -> tokenizers.Tokenizer:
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
    stamps = [(str(path), file_stamp(path)) for path in sources if path.exists()]
    key = hashlib.sha256(repr((CACHE_VERSION, stamps)).encode()).hexdigest()[:32]
    cached = cache_folder(options.cache_dir) / "tokenizers" / f"{key}.json"
    with suppress(ChatuiError):
        return parse_tokenizer(cached)
    backend = convert()
    with suppress(OSError), replacing(cached) as file:  # Without the cache, the next load is only slower.
        file.write(backend.to_str().encode())
    return backend


def _convert_with_transformers(folder: Path, options: LoadOptions) -> tokenizers.Tokenizer:
    from transformers import AutoTokenizer

    try:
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
