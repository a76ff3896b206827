"""`chatui models`: the models on this machine."""

import json
from dataclasses import asdict

import click

from chatui.app import wording
from chatui.app.safe_text import one_line
from chatui.engines.sources.local import models_on_disk


@click.command("models")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
def models_command(as_json: bool) -> None:
    """List the models on this machine."""
    models = models_on_disk()
    if as_json:
        click.echo(json.dumps([asdict(model) for model in models], default=str, indent=2))
        return
    if not models:
        click.echo("No models yet. Fetch one with: chatui HuggingFaceTB/SmolLM2-360M-Instruct", err=True)
    width = max((len(model.name) for model in models), default=0)
    for model in models:
        state = "" if model.complete else "  incomplete"
        click.echo(f"{one_line(model.name):<{width}}  {wording.size(model.size):>8}{state}")
