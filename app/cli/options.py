"""The flags that several commands share. Each is named after its config key."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from chatui.app.cli import completion
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import CHOICES, KNOBS, TEMPLATES, check

Command = TypeVar("Command", bound=Callable[..., Any])
_WORDS = {**CHOICES, "device": ("auto", "cpu", "cuda", "mps"), "template": TEMPLATES}


def given(flags: Mapping[str, object]) -> dict[str, object]:
    """The flags that were really on the command line."""
    return {key: value for key, value in flags.items() if value is not None and value != ()}


def validate(_context: click.Context, parameter: click.Parameter, value: object) -> object:
    if value is not None:
        try:
            check(str(parameter.name), value)
        except ChatuiError as error:
            raise click.BadParameter(str(error)) from error
    return value


def _flag(name: str, description: str, **details: Any) -> Callable[[Command], Command]:
    names_a_path = any(kind in details.get("metavar", "") for kind in ("FILE", "FOLDER", "MODEL"))
    offers = completion.one_of(_WORDS.get(name.removeprefix("--"), ()), or_file=names_a_path)
    return click.option(name, help=description, default=None, callback=validate, shell_complete=offers, **details)


def _apply(command: Command, *flags: Callable[[Command], Command]) -> Command:
    for flag in reversed(flags):
        command = flag(command)
    return command


def device_option(command: Command) -> Command:
    return _apply(command, _flag("--device", "Where the model runs.", type=str.lower, metavar="auto|cpu|cuda[:N]|mps"))


def loading_options(command: Command) -> Command:
    return _apply(
        command,
        device_option,
        _flag("--quant", "How the weights are stored.", type=str.lower, metavar="|".join(CHOICES["quant"])),
        _flag("--bf16/--no-bf16", "Keep what is not quantized in 16 bits, or in float32."),
        _flag("--threads", "Compute threads. Default: the cores that are free to use.", type=int, metavar="N"),
        _flag("--context", "Context length in tokens. Default: at most 8192.", type=int, metavar="N"),
        _flag("--engine", "What runs the model.", type=str.lower, metavar="|".join(CHOICES["engine"])),
        _flag("--template", f"Chat template: {', '.join(TEMPLATES)} or a Jinja file.", metavar="NAME|FILE"),
        _flag(
            "--gpu-layers",
            "Layers on the CUDA card; the CPU runs the rest. Default: all that fit.",
            type=int,
            metavar="N",
        ),
        _flag("--ignore-memory", "Load a model even if it seems too large for the free memory.", is_flag=True),
        _flag(
            "--compile/--no-compile", "Use torch.compile in the transformers and checkpoint engines: a slower start."
        ),
        _flag(
            "--code",
            "The Python file or package that defines a checkpoint's model. It will run.",
            metavar="FILE[:CLASS]",
        ),
        _flag("--tokenizer", "Use this tokenizer instead of the model's own.", metavar="bytes|FILE|HUB_ID|CLASS"),
        _flag("--config", "The settings that a checkpoint's model is built with.", metavar="FILE|JSON"),
        _flag("--base", "The model that a LoRA adapter was trained on.", metavar="MODEL"),
        _flag("--trust-remote-code", "Allow Python code that comes with the model to run.", is_flag=True),
        _flag("--cache-dir", "Folder for packed models and other caches.", metavar="FOLDER"),
    )


def app_options(command: Command) -> Command:
    idle = "Unload the model after this long without use; 0 is never."
    return _apply(command, _flag("--idle-minutes", idle, type=float, metavar="X"))


def _sampling_flag(key: str) -> Callable[[Command], Command]:
    knob = KNOBS[key]
    kind, metavar = (int, "N") if knob.allowed.whole else (float, "X")
    return _flag(f"--{key.replace('_', '-')}", knob.about, type=kind, metavar=metavar)


def generating_options(command: Command) -> Command:
    return _apply(
        command,
        *map(_sampling_flag, KNOBS),
        _flag("--stop", "End the reply before this text. Repeatable.", multiple=True, metavar="TEXT"),
        _flag("--system", "System prompt.", metavar="TEXT"),
        _flag("--thinking/--no-thinking", "Switch reasoning on or off, where the template allows."),
        _flag("--raw", "Use no chat template: the model continues the text as written.", is_flag=True),
        _flag("--ignore-eos", "Go on past the model's end tokens.", is_flag=True),
        _flag("--speculate/--no-speculate", "Check guessed tokens in batches: the same reply, sooner. Default: on."),
        _flag("--top-logprobs", "Record the N likeliest tokens at each step.", type=int, metavar="N"),
    )
