"""The command line's root: the app, and the table of subcommands.

A subcommand's module is imported only when it is called.
"""

import importlib
import sys

import click
from click.shell_completion import CompletionItem

from chatui.app.cli import completion
from chatui.app.cli.mistyping import mistyped_command
from chatui.app.cli.options import app_options, generating_options, given, loading_options
from chatui.app.cli.startup import without_gc
from chatui.app.config import read_config
from chatui.app.logs import explain
from chatui.engines.core.errors import Cancelled

# Name: (module in this package, summary). The module defines `NAME_command`.
COMMANDS = {
    "run": ("run", "Print one reply, or a batch of them."),
    "serve": ("serve", "Serve models to editors, agents and scripts."),
    "models": ("models", "List the models on this machine."),
    "pull": ("pull", "Download a model from the Hugging Face Hub."),
    "chats": ("chats", "List or search saved chats."),
    "export": ("chats", "Write a saved chat, or all of them, as files."),
    "import": ("chats", "Add chats that chatui or another program exported."),
    "rename": ("chats", "Give a saved chat a new title."),
    "delete": ("chats", "Erase saved chats."),
    "quantize": ("quantize", "Write a model as a quantized checkpoint."),
    "bench": ("bench", "Measure a model's speed."),
    "doctor": ("doctor", "Report this machine's devices, and check the kernels on them."),
    "cache": ("cache", "Show or clear the cache of packed models."),
}
HELP_FLAGS = ["-h", "--help"]
FAILED, INTERRUPTED = 1, 130


@click.command("", hidden=True)
@click.argument("model", required=False, shell_complete=completion.models)
@loading_options
@app_options
@generating_options
def app_command(model: str | None, **flags: object) -> None:
    """Open the app. MODEL is a Hub id or a path; without it, the last one used."""
    config = read_config()
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise click.UsageError("The app needs a terminal. In a pipe or a script, use: chatui run MODEL -p TEXT")
    with without_gc():
        from chatui.app.tui.launch import launch

    launch(model, given(flags), config)


class _NamelessContext(click.Context):
    @property
    def command_path(self) -> str:
        return super().command_path.rstrip()


app_command.context_class = _NamelessContext


class Commands(click.Group):
    """Opens the app unless the first argument names a subcommand."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None if cmd_name else app_command
        with without_gc():
            module = importlib.import_module(f"{__package__}.{COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        opens_app = args[0] not in (*COMMANDS, *HELP_FLAGS, "--version") if args else not ctx.resilient_parsing
        if opens_app and args and not ctx.resilient_parsing and (meant := mistyped_command(args[0], COMMANDS)):
            raise click.UsageError(f"There is no command or local model {args[0]!r}. Did you mean `chatui {meant}`?")
        return super().parse_args(ctx, ["", *args] if opens_app else args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """The first word may be a command, one of the app's flags, or its model."""
        if incomplete.startswith("-"):
            return app_command.shell_complete(ctx, incomplete)
        found = [CompletionItem(name, help=text) for name, (_, text) in COMMANDS.items() if name.startswith(incomplete)]
        return found + [one for one in completion.models(ctx, None, incomplete) if one.type == "plain" or not found]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])
        parameters = (*app_command.params, *self.get_params(ctx))
        records = [option.get_help_record(ctx) for option in parameters if isinstance(option, click.Option)]
        with formatter.section("Options"):
            formatter.write_dl([record for record in records if record])


@click.group(
    cls=Commands,
    subcommand_metavar="[MODEL] | COMMAND [ARGS]...",
    context_settings={"help_option_names": HELP_FLAGS, "max_content_width": 110},
)
@click.version_option(package_name="chatui", prog_name="chatui")
def cli() -> None:
    """Chat with local language models in the terminal.

    Without a command, open the app. MODEL is a Hub id or a path; without it, the last one used.
    """


def exit_status(arguments: list[str]) -> int:
    try:
        return int(cli.main(arguments, prog_name="chatui", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt, Cancelled):
        return INTERRUPTED
    except Exception as error:
        click.echo(f"chatui: {explain(error)}", err=True)
        return FAILED
