"""What a GGUF file says about chatting: its tokens, its template and its sampling settings."""

from collections.abc import Collection
from typing import Any

from chatui.engines.core.files import damaged
from chatui.engines.formats.gguf.header import Header
from chatui.engines.formats.gguf.metadata import Strings

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_TOKEN_NAMES = {"bos": "bos", "eos": "eos", "eot": "eot", "unknown": "unk", "padding": "pad"}


def generation_settings(header: Header, end_spellings: Collection[str]) -> dict[str, Any]:
    """In the form of a generation_config.json. Tokens spelled as in `end_spellings` count as end tokens too."""
    metadata = header.metadata
    ends = [token_id(header, kind) for kind in ("eos", "eot", "eom")]
    if isinstance(listed := metadata.get("tokenizer.ggml.eos_token_ids"), list):
        ends += listed
    tokens = token_list(header)
    ends += sorted({index for spelling in end_spellings for index in tokens.indices_of(spelling)})
    values = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    # Stored as float32, 0.7 would show as 0.699999988.
    rounded = {name: round(value, 6) if isinstance(value, float) else value for name, value in values.items()}
    return rounded | {"eos_token_id": ends}


def named_tokens(header: Header) -> dict[str, str]:
    ids = {f"{name}_token": token_id(header, kind) for kind, name in _TOKEN_NAMES.items()}
    return {name: token_list(header)[index] for name, index in ids.items() if index is not None}


def chat_template(header: Header) -> str | None:
    sources = (header.metadata.get(key) for key in ("tokenizer.chat_template", "tokenizer.chat_template.default"))
    return next((source for source in sources if isinstance(source, str) and source.strip()), None)


def token_id(header: Header, kind: str) -> int | None:
    index = header.metadata.get(f"tokenizer.ggml.{kind}_token_id")
    return index if type(index) is int and 0 <= index < len(token_list(header)) else None


def token_list(header: Header) -> Strings:
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, Strings) or not tokens:
        raise damaged(header.files[0], "it has no vocabulary")
    return tokens


def token_types(header: Header) -> list[int]:
    count = len(token_list(header))
    types = header.metadata.get("tokenizer.ggml.token_type", [NORMAL] * count)
    if not isinstance(types, list) or len(types) != count:
        raise damaged(header.files[0], f"it does not give a type for each of its {count:,} tokens")
    return types
