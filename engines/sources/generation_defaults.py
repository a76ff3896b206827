"""What a model's files say about generating: its sampling settings and its end tokens."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object
from chatui.engines.core.options import RANGES, Sampling
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.gguf.chat_settings import generation_settings
from chatui.engines.formats.gguf.header import read_gguf
from chatui.engines.text.tokenizer import Tokenizer

_FILE = "generation_config.json"
_SETTINGS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p")},
    **{f"{kind}_penalty": f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")},
    "max_new_tokens": "max_tokens",
}


def read_defaults(path: Path, monitor: Monitor, overrides: Mapping[str, Any] | None = None) -> Sampling:
    """`path` is a model's folder or GGUF file."""
    config = {**_generation_config(path), **(overrides or {})}
    defaults = Sampling()
    for key, name in _SETTINGS.items():
        value = config.get(key)
        if value is None or (name in ("top_k", "max_tokens") and value in (-1, -2)):  # "Off", to vLLM and Ollama.
            continue
        if isinstance(value, float) and value.is_integer() and RANGES[name].whole:
            value = int(value)
        try:
            defaults = replace(defaults, **{name: value})
        except ChatuiError as error:
            monitor.notice(f"Ignoring a default in the model's {_FILE if path.is_dir() else 'settings'}: {error}")
    return replace(defaults, temperature=0.0) if config.get("do_sample") is False else defaults


def read_end_ids(path: Path, tokenizer: Tokenizer) -> frozenset[int]:
    """Models disagree with themselves about their end tokens, so every source counts."""
    config = read_json_object(path / "config.json")
    found: list[object] = []
    for source in (_generation_config(path), config, config.get("text_config")):
        declared = source.get("eos_token_id") if isinstance(source, dict) else None
        found.extend(declared if isinstance(declared, list) else [declared])
    named = tokenizer.named_tokens
    found.extend(tokenizer.token_id(named[name]) for name in ("eos_token", "eot_token") if name in named)
    return frozenset(int(text) for token in found if (text := str(token).strip()).isdecimal() and len(text) < 10)


def _generation_config(path: Path) -> dict[str, Any]:
    return generation_settings(read_gguf(path)) if path.is_file() else read_json_object(path / _FILE)
