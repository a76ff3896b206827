"""What a model's files say about generating: its sampling settings and its end tokens."""

from dataclasses import replace
from pathlib import Path

from chatui.engines.errors import ChatuiError
from chatui.engines.files import read_json_object
from chatui.engines.monitor import Monitor
from chatui.engines.options import RANGES, Sampling
from chatui.engines.text.tokenizer import Tokenizer

_FILE = "generation_config.json"
_SETTINGS = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")} | {
    "max_new_tokens": "max_tokens"
}


def read_defaults(folder: Path, monitor: Monitor) -> Sampling:
    config = read_json_object(folder / _FILE)
    defaults = Sampling()
    for key, name in _SETTINGS.items():
        value = config.get(key)
        if value is None or (key, value) == ("top_k", -1):  # vLLM writes -1 for "off".
            continue
        if isinstance(value, float) and value.is_integer() and RANGES[name].whole:
            value = int(value)
        try:
            defaults = replace(defaults, **{name: value})
        except ChatuiError as error:
            monitor.notice(f"Ignoring a default in the model's {_FILE}: {error}")
    return replace(defaults, temperature=0.0) if config.get("do_sample") is False else defaults


def read_end_ids(folder: Path, tokenizer: Tokenizer) -> frozenset[int]:
    """Models disagree with themselves about their end tokens, so every source counts."""
    config = read_json_object(folder / "config.json")
    found: list[object] = []
    for source in (read_json_object(folder / _FILE), config, config.get("text_config")):
        declared = source.get("eos_token_id") if isinstance(source, dict) else None
        found.extend(declared if isinstance(declared, list) else [declared])
    named = tokenizer.named_tokens
    found.extend(tokenizer.token_id(named[name]) for name in ("eos_token", "eot_token") if name in named)
    return frozenset(token for token in found if isinstance(token, int))
