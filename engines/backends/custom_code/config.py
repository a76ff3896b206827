"""The arguments that a checkpoint's model is built with: from the checkpoint, a file beside it, or `--config`."""

import argparse
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_text
from chatui.engines.core.paths import user_path
from chatui.engines.core.toml import parse_toml
from chatui.engines.formats.pickle import Record

_KEYS = ("model_config", "model_args", "config", "cfg", "hyper_parameters", "hparams", "args")
_FILE_STEMS = ("model_config", "config", "params", "hparams")
_SUFFIXES = (".json", ".yaml", ".yml", ".toml")
_SMALL_NUMBER = re.compile(r"\d+[eE]-\d+")  # YAML 1.1 reads 1e-5 as a string.
_LENGTHS = (
    *("max_seq_len", "max_seq_length", "max_sequence_length", "max_position_embeddings", "block_size", "n_positions"),
    *("context_length", "context_len", "context_size", "n_ctx", "ctx_len", "max_len", "seq_len", "sequence_len"),
)


class ModelArgs(dict[str, Any]):
    """Serves code that reads `config["width"]` and code that reads `config.width`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the config has no {name!r}")
        return self[name]

    __setattr__ = dict.__setitem__


def read_settings(path: Path, content: Mapping[str, Any], given: str | None) -> ModelArgs:
    """The checkpoint's own config, or else a file beside it; then what `--config` sets."""
    stored = (_as_args(content.get(key)) for key in _KEYS)
    settings = next((found for found in stored if isinstance(found, ModelArgs) and found), None)
    chosen = _read_option(given) if given else ModelArgs()
    if settings is None:
        folder = path if path.is_dir() else path.parent
        beside = (folder / f"{stem}{suffix}" for stem in (path.stem, *_FILE_STEMS) for suffix in _SUFFIXES)
        file = next(filter(Path.is_file, beside), None)
        settings = _parse(read_text(file), file.suffix, str(file)) if file else ModelArgs()
    return ModelArgs(_model_part(settings) | _model_part(chosen))


def trained_length(places: Iterable[object]) -> int | None:
    """The model's context length, from the first config or module that states one."""
    values = (getattr(place, name, None) for place in places for name in _LENGTHS)
    return next((value for value in values if type(value) is int and value > 1), None)


def _model_part(settings: ModelArgs) -> ModelArgs:
    """The config of a whole training run keeps the model's in a section."""
    sections = (settings.get(key) for key in ("model", "model_config", "model_args"))
    section = next((section for section in sections if isinstance(section, ModelArgs)), ModelArgs())
    return ModelArgs(settings | section)


def _read_option(text: str) -> ModelArgs:
    if text.lstrip().startswith("{"):
        return _parse(text, ".json", "--config")
    path = user_path(text)
    return _parse(read_text(path), path.suffix.lower(), str(path))


def _parse(text: str, suffix: str, origin: str) -> ModelArgs:
    try:
        if suffix in (".yaml", ".yml"):
            content = _as_args(yaml.safe_load(text), from_yaml=True)
        else:
            content = _as_args(parse_toml(text) if suffix == ".toml" else json.loads(text))
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())[:300]  # YAML gives the place on a later line.
        raise ChatuiError(f"{origin} is not a valid config ({cause}). Write it as JSON, YAML or TOML.") from error
    if not isinstance(content, ModelArgs):
        raise ChatuiError(f'{origin} holds no table of settings. Write one such as {{"vocab_size": 259}}.')
    return content


def _as_args(value: Any, from_yaml: bool = False) -> Any:
    if isinstance(value, Record | argparse.Namespace):
        value = vars(value)
    if isinstance(value, Mapping):
        return ModelArgs({key: _as_args(inner, from_yaml) for key, inner in value.items()})
    if from_yaml and isinstance(value, str) and _SMALL_NUMBER.fullmatch(value):
        return float(value)
    return value
