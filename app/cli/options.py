"""The flags that several commands share, built from the options' declarations."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import click

from chatui.app.cli import completion
from chatui.app.config import (
    APP_OPTIONS,
    CHAT_OPTIONS,
    LOAD_OPTIONS,
    REQUEST_OPTIONS,
    SAMPLING_OPTIONS,
    SERVER_OPTIONS,
    TOOL_OPTIONS,
)
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.option_spec import OptionSpec
from chatui.engines.core.validation import Switch, TextList

F = TypeVar("F", bound=Callable[..., Any])
_PATH_METAVARS = ("FILE", "FOLDER", "MODEL")


def given(flags: Mapping[str, object]) -> dict[str, object]:
    """The flags that were really on the command line."""
    return {key: value for key, value in flags.items() if value is not None and value != ()}


def flag(spec: OptionSpec, *short_forms: str) -> Callable[[F], F]:
    """Its default is `None`, so that a flag that is left out does not override the config file."""

    def validate(_context: click.Context, _parameter: click.Parameter, value: object) -> object:
        if value is not None and value != ():
            try:
                spec.validated(value)
            except ChatuiError as error:
                raise click.BadParameter(str(error)) from error
        return value

    allowed, dashed = spec.allowed, spec.name.replace("_", "-")
    details: dict[str, Any]
    if isinstance(allowed, Switch):
        spelling = f"--{dashed}/--no-{dashed}" if allowed.negatable else f"--{dashed}"
        details = {"is_flag": True}
    else:
        spelling = f"--{dashed}"
        details = {"type": allowed.parse, "metavar": allowed.metavar, "multiple": isinstance(allowed, TextList)}
    offers = completion.one_of(allowed.words, or_file=any(word in allowed.metavar for word in _PATH_METAVARS))
    return click.option(
        *short_forms, spelling, help=spec.help, default=None, callback=validate, shell_complete=offers, **details
    )


def _with_flags(command: F, specs: Iterable[OptionSpec]) -> F:
    for spec in reversed(list(specs)):
        command = flag(spec)(command)
    return command


def device_option(command: F) -> F:
    return flag(LOAD_OPTIONS["device"])(command)


def loading_options(command: F) -> F:
    return _with_flags(command, LOAD_OPTIONS.values())


def app_options(command: F) -> F:
    return _with_flags(command, APP_OPTIONS.values())


def server_options(command: F) -> F:
    return _with_flags(command, SERVER_OPTIONS.values())


def reply_options(command: F) -> F:
    return _with_flags(command, (SAMPLING_OPTIONS | CHAT_OPTIONS | REQUEST_OPTIONS).values())


def generating_options(command: F) -> F:
    return reply_options(_with_flags(command, TOOL_OPTIONS.values()))
