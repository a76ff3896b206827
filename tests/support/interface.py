"""chatui's public interface as lines of text, read from the working product. A release freezes them in a file."""

import inspect
import json
import subprocess
from dataclasses import MISSING, fields, is_dataclass

import click

import chatui.engines
from chatui.app.benchmark.terminal import CHATUI
from chatui.app.cli.root import app_command, cli
from chatui.app.tui.commands.table import COMMANDS


def chatui_output(*arguments):
    done = subprocess.run([*CHATUI, *map(str, arguments)], input="", capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def command_line():
    context = click.Context(cli)
    commands = {f"chatui {name}": cli.get_command(context, name) for name in cli.list_commands(context)}
    yield from (f"chatui {flag}" for option in cli.get_params(context) for flag in option.opts)
    for name, command in {"chatui": app_command, **commands}.items():
        yield name
        arguments = [one for one in command.params if isinstance(one, click.Argument)]
        for number, argument in enumerate(arguments, 1):
            yield from _forms(f"{name} argument {number}", argument)
        for option in command.params:
            if isinstance(option, click.Option):
                for flag in (*option.opts, *option.secondary_opts):
                    yield from _forms(f"{name} {flag}", option)


def _forms(start, parameter):
    yield start if getattr(parameter, "is_flag", False) else f"{start} VALUE"
    if parameter.multiple or parameter.nargs == -1:
        yield f"{start} may repeat"
    if not parameter.required and isinstance(parameter, click.Argument):
        yield f"{start} may be left out"
    yield from (f"{start} {choice}" for choice in getattr(parameter.type, "choices", ()))


def app_commands():
    for command in COMMANDS:
        yield command.name
        if command.listed:
            yield f"{command.name} as /{command.name}"
        if command.argument:
            yield f"{command.name} takes an argument"
        yield from (f"{command.name} on {key}" for key in command.keys.split())


def python_names(model):
    """Of `Model` and its tokenizer this gives every public member; a release freezes those that its docs name."""
    for name in chatui.engines.__all__:
        value = getattr(chatui.engines, name)
        yield name
        if is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in fields(value))
            yield from (
                f"{name}.{field.name} = {field.default!r}" for field in fields(value) if field.default != MISSING
            )
        if is_dataclass(value) or inspect.isfunction(value):
            yield from _parameters(name, value)
    for owner, value in (("Model", model), ("Model.tokenizer", model.tokenizer), ("Model.info", model.info)):
        for name in dir(value):
            if not name.startswith("_") or name in ("__enter__", "__exit__"):
                yield f"{owner}.{name}"
                if inspect.ismethod(member := getattr(value, name)) and not name.startswith("_"):
                    yield from _parameters(f"{owner}.{name}", member)


def _parameters(name, function):
    parameters = list(inspect.signature(function).parameters.values())
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    yield f"{name}() needs {', '.join(required) or 'nothing'}"
    for number, parameter in enumerate(parameters, 1):
        yield f"{name}({parameter.name}=)"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}() takes {parameter.name} as argument {number}"


def json_fields(model_folder):
    """`model_folder` must be among the models that chatui lists."""
    brief = "--rounds", 1, "--prompt-tokens", 20, "--decode-tokens", 4, "--quality", "--speculation"
    calls = {
        "run": ("run", model_folder, "-p", "hi", "--json", "--save", "--max-tokens", 4, "--top-logprobs", 2),
        "models": ("models", "--json"),
        "chats": ("chats", "--json"),
        "cache": ("cache", "--json"),
        "doctor": ("doctor", "--check", "--device", "cpu", "--json"),
        "bench": ("bench", model_folder, *brief, "--json"),
    }
    results = {name: json.loads(chatui_output(*arguments)) for name, arguments in calls.items()}
    results["export"] = json.loads(chatui_output("export", results["chats"][0]["id"], "--format", "json"))
    for name, result in results.items():
        yield from _shape(name, result)


def _shape(path, value):
    if isinstance(value, dict):
        yield f"{path}: object"
        for key, member in value.items():
            yield from _shape(f"{path}.{key}", member)
    elif isinstance(value, list):
        yield f"{path}: array"
        for member in value:
            yield from _shape(f"{path}[]", member)
    else:
        yield path
        if value is not None:
            yield f"{path}: {({str: 'string', bool: 'boolean'}).get(type(value), 'number')}"
