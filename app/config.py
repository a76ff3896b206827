"""The user's config.toml, and the order in which flags, the panel, that file and the model decide a setting."""

import difflib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from chatui.engines.core.config_file import misconfigured, read_document
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_text
from chatui.engines.core.messages import Message, Request
from chatui.engines.core.option_spec import OptionSpec, PanelRow, by_name, specs_of
from chatui.engines.core.options import LoadOptions, Sampling
from chatui.engines.core.paths import config_folder, user_path
from chatui.engines.core.validation import Name, Number, PromptText, Switch, TextList

VERSION = 1
MAX_SCHEMA_BYTES = 1_000_000
LOAD_OPTIONS = specs_of(LoadOptions)
SAMPLING_OPTIONS = specs_of(Sampling)
REQUEST_OPTIONS = specs_of(Request)
CHAT_OPTIONS = by_name(
    OptionSpec(
        "system",
        "",
        PromptText(),
        "System prompt.",
        PanelRow("prompt", "System", "Instructions that the model reads before the chat.", unset="none", order=1),
    ),
    OptionSpec(
        "schema",
        "",
        Name("FILE"),
        "A JSON Schema that the answer must keep to: a file, or the JSON itself.",
        PanelRow("prompt", "Schema", unset="none", order=5),
    ),
)
TOOL_OPTIONS = by_name(
    OptionSpec("mcp", "", Name("FILE"), "A JSON file with mcpServers, whose tools the model may call."),
    OptionSpec("allow_tool", (), TextList("NAME"), "Run this tool without asking. Repeatable."),
)
APP_OPTIONS = by_name(
    OptionSpec("idle_minutes", None, Number(0, 100_000), "Unload the model after this long without use; 0 is never."),
    OptionSpec("titles", True, Switch(negatable=True), "Let the model write the chats' titles. Default: on."),
)
SERVER_OPTIONS = by_name(
    OptionSpec("host", "127.0.0.1", Name("ADDRESS"), "Listen here. Default: 127.0.0.1. Any but loopback needs a key."),
    OptionSpec("port", 8470, Number(0, 65535, whole=True), "Default: 8470. 0 takes a free one."),
    OptionSpec("key_env", "", Name(), "The environment variable with the key that clients must send."),
    OptionSpec("allow_origin", (), TextList("URL"), "Let web pages from this address use the server. Repeatable."),
    OptionSpec("allow_host", (), TextList("NAME"), "Answer to this host name too, such as a proxy's. Repeatable."),
)
MODEL_PARTS = ("code", "tokenizer", "config", "base")
ONE_MODEL_KEYS = (*MODEL_PARTS, "trust_remote_code", "draft")
"""These flags are about the model that they came with, and reach no other."""
_WITHOUT_FLAGS = by_name(
    OptionSpec("model", "", Name("MODEL"), "The model to load when none is named."),
    OptionSpec("theme", "", Name(), "The app's colours."),
)
OPTIONS = (
    LOAD_OPTIONS
    | SAMPLING_OPTIONS
    | REQUEST_OPTIONS
    | CHAT_OPTIONS
    | TOOL_OPTIONS
    | APP_OPTIONS
    | SERVER_OPTIONS
    | _WITHOUT_FLAGS
)
"""Every config key."""
TABLES = ("keys", "models", "endpoints")


@dataclass(frozen=True)
class Config:
    """The file's checked top-level settings, and its tables (such as `[keys]`) as they were written."""

    values: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class LayeredSettings:
    """What the user chose, by config key. Whatever is absent is left to the model or to chatui."""

    values: Mapping[str, Any]

    @property
    def system(self) -> str:
        return str(self.values.get("system") or "")

    def load_options(self) -> LoadOptions:
        return LoadOptions(**self._only(LOAD_OPTIONS))

    def sampling(self, model_defaults: Sampling) -> Sampling:
        return replace(model_defaults, **self._only(SAMPLING_OPTIONS))

    def request(self, messages: tuple[Message, ...]) -> Request:
        return Request(messages=messages, schema=read_schema(self.values.get("schema")), **self._only(REQUEST_OPTIONS))

    def _only(self, keys: Iterable[str]) -> dict[str, Any]:
        return {key: self.values[key] for key in keys if key in self.values}


def read_schema(given: str | None) -> dict[str, Any] | None:
    """From its JSON or its file."""
    if not given:
        return None
    is_inline = given.lstrip().startswith("{")
    subject = "The schema" if is_inline else given
    try:
        schema = json.loads(given if is_inline else read_text(user_path(given), MAX_SCHEMA_BYTES))
    except (ValueError, RecursionError) as error:
        raise ChatuiError(f"{subject} is not valid JSON ({error}). Correct it.") from error
    if not isinstance(schema, dict):
        raise ChatuiError(f'{subject} holds no JSON Schema, which is an object such as {{"type": "integer"}}.')
    return schema


def layer(
    config: Config, flags: Mapping[str, object], remembered: Mapping[str, object] | None = None
) -> LayeredSettings:
    """A flag beats what the panel remembers, which beats the config file, which beats the model's defaults."""
    return LayeredSettings({**config.values, **(remembered or {}), **flags})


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
    if key not in OPTIONS and isinstance(value, dict):
        raise ChatuiError(
            f"there is no table [{key}]. Did you mean [{nearest(key, TABLES)}]? Settings go above all tables."
        )
    if key not in OPTIONS:
        raise ChatuiError(f"there is no setting {key!r}. Did you mean {nearest(key, OPTIONS)!r}?")
    value = checked_value(key, value)
    # That file starts programs, so the folder that chatui happens to run in must not decide which it is.
    return str(config_folder() / user_path(str(value))) if key == "mcp" and value else value


def checked_value(key: str, value: object) -> object:
    if isinstance(value, str):
        value = OPTIONS[key].allowed.from_config(value)
    OPTIONS[key].validated(value)
    return value


def nearest(key: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
