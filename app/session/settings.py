"""The settings in force for one model: flags, then what the panel remembers, then config.toml, then its defaults."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from chatui.app.config import (
    LOAD_OPTIONS,
    MODEL_PARTS,
    ONE_MODEL_KEYS,
    OPTIONS,
    SAMPLING_OPTIONS,
    Config,
    LayeredSettings,
    layer,
)
from chatui.app.store.preferences import Preferences
from chatui.app.store.records import Value
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.messages import Message, Request
from chatui.engines.core.options import LoadOptions, Sampling
from chatui.engines.core.paths import user_path

# A request can name its own template, which spares the reload.
RELOAD_KEYS = tuple(key for key in LOAD_OPTIONS if key != "template")
PRESET_KEYS = (*SAMPLING_OPTIONS, "system")
PROMPT_KEYS = ("stop", "template", "raw", "thinking", "reasoning_effort", "schema", "regex", "picture_detail")
REPLY_KEYS = (*SAMPLING_OPTIONS, *PROMPT_KEYS, "system")
"""The settings in which two replies of one loaded model can differ."""
INSPECTOR_LOGPROBS = 8


class ModelSettings:
    def __init__(self, config: Config, flags: Mapping[str, object], preferences: Preferences) -> None:
        self._config = config
        self._flags = dict(flags)
        self._preferences = preferences
        self._model: str | None = None
        self._remembered: dict[str, Value] = {}
        self.defaults = Sampling()

    def use(self, model: str, defaults: Sampling | None = None) -> None:
        """`defaults` are given once the model has loaded."""
        if defaults is None and self._model not in (None, model):
            self._flags = {key: value for key, value in self._flags.items() if key not in ONE_MODEL_KEYS}
        chosen_before_any_model = self._remembered if self._model is None else {}
        self.defaults = defaults or (self.defaults if model == self._model else Sampling())
        self._model = model
        self._remembered = self._saved_for(model)
        self._remembered |= chosen_before_any_model
        self._preferences.save_settings(model, chosen_before_any_model)
        if defaults:
            self.change({key: _absolute(str(self._flags[key])) for key in MODEL_PARTS if self._flags.get(key)})

    def __getitem__(self, key: str) -> Any:
        value = self._layered().values.get(key, self.default(key))
        return tuple(value) if isinstance(value, list) else value

    def default(self, key: str) -> Any:
        return getattr(self.defaults, key) if key in SAMPLING_OPTIONS else OPTIONS[key].default

    def change(self, values: Mapping[str, Value]) -> None:
        """What the user sets in the app replaces a flag for the rest of this launch."""
        check(values)
        for key, value in values.items():
            self._flags.pop(key, None)
            self._remembered[key] = value
            if value == self.default(key) and key not in self._config.values:
                del self._remembered[key]
        if self._model:
            kept = {key: value for key, value in values.items() if key in self._remembered}
            self._preferences.save_settings(self._model, kept, forget=tuple(values.keys() - kept))

    def preset(self, name: str) -> dict[str, Value]:
        return preset_values(self._preferences, name)

    def load_options(self) -> LoadOptions:
        return replace(self._layered().load_options(), template=None)

    def options_for(self, model: str) -> LoadOptions:
        """Those that another model would be loaded with."""
        flags = {key: value for key, value in self._flags.items() if key not in ONE_MODEL_KEYS}
        unsaved = self._remembered if self._model is None else {}
        return layer(self._config, flags, self._saved_for(model) | unsaved).load_options()

    def prepare(self, model: str, values: Mapping[str, Value]) -> None:
        """Like `change`, for a model that is about to be loaded."""
        for key in values:
            self._flags.pop(key, None)
            if self._model is None:
                self._remembered.pop(key, None)
        self._preferences.save_settings(model, values)

    def sampling(self) -> Sampling:
        return self._layered().sampling(self.defaults)

    def request(self, messages: tuple[Message, ...], values: Mapping[str, Any]) -> Request:
        """`values` has every key of `PROMPT_KEYS`."""
        request = LayeredSettings({**self._layered().values, **{key: values[key] for key in PROMPT_KEYS}}).request(
            messages
        )
        return replace(request, template=values["template"], top_logprobs=max(request.top_logprobs, INSPECTOR_LOGPROBS))

    def _saved_for(self, model: str) -> dict[str, Value]:
        """Another version of chatui may have saved settings that this one refuses."""
        return {key: value for key, value in self._preferences.settings(model).items() if _is_valid(key, value)}

    def _layered(self) -> LayeredSettings:
        return layer(self._config, self._flags, self._remembered)


def preset_values(preferences: Preferences, name: str) -> dict[str, Value]:
    presets = preferences.presets()
    if name not in presets:
        known = f"There are: {', '.join(presets)}." if presets else "/presets in the app saves one."
        raise ChatuiError(f"There is no preset {name!r}. {known}")
    values = {key: value for key, value in presets[name].items() if key in PRESET_KEYS}
    check(values)
    return values


def _absolute(value: str) -> str:
    """A path, with or without `:CLASS`, made absolute. Other values stay as they are."""
    for path, colon, name in ((value, "", ""), value.rpartition(":")):
        if path and os.path.exists(user_path(path)):  # noqa: PTH110 (pathlib raises for odd names)
            return f"{user_path(path).absolute()}{colon}{name}"
    return value


def check(values: Mapping[str, Value]) -> None:
    for key, value in values.items():
        if key not in OPTIONS:
            raise ChatuiError(f"There is no setting {key!r}.")
        OPTIONS[key].validated(value)


def _is_valid(key: str, value: Value) -> bool:
    try:
        check({key: value})
    except ChatuiError:
        return False
    return True
