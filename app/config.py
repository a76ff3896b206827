"""The user's config.toml, and the order in which flags, the panel, that file and the model decide a setting."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from chatui.engines.core.config_file import misconfigured, read_document
from chatui.engines.core.conversation import Message, Request
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import CHOICES, LoadOptions, Sampling, check

VERSION = 1
LOAD_KEYS = tuple(option.name for option in fields(LoadOptions))
SAMPLING_KEYS = tuple(option.name for option in fields(Sampling))
REQUEST_KEYS = ("stop", "raw", "ignore_eos", "speculate", "top_logprobs", "thinking")
KEYS = (*LOAD_KEYS, *SAMPLING_KEYS, *REQUEST_KEYS, "system", "model", "theme", "idle_minutes")
TABLES = ("keys", "models", "endpoints")


@dataclass(frozen=True)
class Config:
    """The file's checked top-level settings, and its tables (such as `[keys]`) as they were written."""

    values: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Settings:
    """What the user chose, by config key. Whatever is absent is left to the model or to chatui."""

    values: Mapping[str, Any]

    @property
    def system(self) -> str:
        return str(self.values.get("system") or "")

    def load_options(self) -> LoadOptions:
        return LoadOptions(**self._only(LOAD_KEYS))

    def sampling(self, model_defaults: Sampling) -> Sampling:
        return replace(model_defaults, **self._only(SAMPLING_KEYS))

    def request(self, messages: tuple[Message, ...]) -> Request:
        chosen = self._only(REQUEST_KEYS)
        return Request(messages=messages, stop=tuple(chosen.pop("stop", ())), **chosen)

    def _only(self, keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: self.values[key] for key in keys if key in self.values}


def layer(config: Config, flags: Mapping[str, object], remembered: Mapping[str, object] | None = None) -> Settings:
    """A flag beats what the panel remembers, which beats the config file, which beats the model's defaults."""
    return Settings({**config.values, **(remembered or {}), **flags})


def read_config() -> Config:
    document = read_document()
    try:
        return _parse(document)
    except ChatuiError as error:
        raise misconfigured(str(error)) from error


def _parse(document: dict[str, Any]) -> Config:
    entries: dict[str, Any] = {}
    for written, value in document.items():
        key = written.strip().lower().replace("-", "_")
        if key in entries:
            raise ChatuiError(f"{key} is set twice. Remove one of them.")
        entries[key] = value
    version = entries.pop("version", VERSION)
    if str(version).strip() != str(VERSION):
        raise ChatuiError(f"its version is {version!r}, and this chatui reads version {VERSION}. Upgrade chatui.")
    tables = {key: value for key, value in entries.items() if isinstance(value, dict) and key in TABLES}
    return Config({key: _checked(key, value) for key, value in entries.items() if key not in tables}, tables)


def _checked(key: str, value: object) -> object:
    if key in TABLES:
        raise ChatuiError(f"{key} must be a table, under a line such as [{key}].")
    if key not in KEYS:
        nearest = difflib.get_close_matches(key, TABLES if isinstance(value, dict) else KEYS, n=1, cutoff=0)[0]
        if isinstance(value, dict):
            raise ChatuiError(f"there is no table [{key}]. Did you mean [{nearest}]? Settings go above all tables.")
        raise ChatuiError(f"there is no setting {key!r}. Did you mean {nearest!r}?")
    if isinstance(value, str):
        if key == "stop":
            value = [value]
        elif key in CHOICES or key == "device":
            value = value.strip().lower()
        elif key != "system":
            value = value.strip()
    check(key, value)
    return value
