"""A model's default sampling settings and its end tokens, from its generation config."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.option_spec import specs_of
from chatui.engines.core.options import Sampling
from chatui.engines.core.progress import Monitor
from chatui.engines.text.tokenizer import Tokenizer

# From the keys of generation_config.json to the fields of `Sampling`.
_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}
_MAX_ID_DIGITS = 9


def sampling_defaults(generation_config: Mapping[str, Any], origin: str, monitor: Monitor) -> Sampling:
    """`origin` names the config in the notice about a value that is not allowed."""
    defaults = Sampling()
    for key, name in _FIELDS.items():
        value = generation_config.get(key)
        is_switched_off = name in ("top_k", "max_tokens") and value in (-1, -2)  # As vLLM and Ollama spell it.
        if value is None or is_switched_off:
            continue
        takes_integers = specs_of(Sampling)[name].allowed.parse is int
        if takes_integers and isinstance(value, float) and value.is_integer():
            value = int(value)
        try:
            defaults = replace(defaults, **{name: value})
        except ChatuiError as error:
            monitor.notice(f"Ignoring a default in the model's {origin}: {error}")
    if generation_config.get("do_sample") is False:
        return replace(defaults, temperature=0.0)
    return defaults


def end_token_ids(
    generation_config: Mapping[str, Any], config: Mapping[str, Any], tokenizer: Tokenizer
) -> frozenset[int]:
    """A model's files often disagree about its end tokens, so those of every file count."""
    found: list[object] = []
    for source in (generation_config, config, config.get("text_config")):
        declared = source.get("eos_token_id") if isinstance(source, Mapping) else None
        found.extend(declared if isinstance(declared, list) else [declared])
    named = tokenizer.named_tokens
    found.extend(tokenizer.token_id(named[name]) for name in ("eos_token", "eot_token") if name in named)
    texts = (str(token).strip() for token in found)  # Some configs hold an id as a string.
    return frozenset(int(text) for text in texts if text.isdecimal() and len(text) <= _MAX_ID_DIGITS)
