"""`chatui pull`: download a model without loading it."""

from functools import partial

import click

from chatui.app.cli.options import given, loading_options
from chatui.app.cli.reporter import Reporter
from chatui.app.config import layer, read_config
from chatui.app.logs import stderr_to_log
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Monitor
from chatui.engines.planning.guard import check_download
from chatui.engines.planning.machine import this_machine
from chatui.engines.sources.hub.names import parse_hub_name
from chatui.engines.sources.names import download_projector, find_named


@click.command("pull")
@click.argument("model")
@loading_options
def pull_command(model: str, **flags: object) -> None:
    """Download a model, and print where it is. MODEL is a Hub id, ORG/NAME:Q4_K_M or a Hub URL.

    The loading flags say how it is to fit: a model that cannot is not downloaded, unless --ignore-memory is given.
    """
    options = layer(read_config(), given(flags)).load_options()
    if (name := parse_hub_name(model)) is None:
        raise ChatuiError("Only Hub models can be pulled. Give an id such as HuggingFaceTB/SmolLM2-360M-Instruct.")
    with stderr_to_log() as stderr:
        reporter = Reporter(stderr)
        monitor = Monitor(reporter)
        try:
            check = partial(check_download, this_machine(options), options, monitor)
            source = find_named(model.strip(), monitor, with_code=options.trust_remote_code, check=check)
            if source.path.is_file():
                try:
                    download_projector(name, source.path, monitor)
                except ChatuiError as error:
                    monitor.notice(f"No mmproj file was fetched for it. {error}")
        finally:
            reporter.wipe()
        reporter.write(f"{source.name} is on this machine.\n")
    click.echo(source.path)
