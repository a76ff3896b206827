"""`chatui models`: the models on this machine, and those of the servers in the config file."""

import json
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click

from chatui.app import formatting
from chatui.app.cli.reporter import Reporter
from chatui.app.config import read_config
from chatui.app.safe_text import one_line
from chatui.app.tui.toolkit import fuzzy
from chatui.engines.backends.remote.endpoints import Endpoint, read_endpoints
from chatui.engines.backends.remote.model_list import ServedModel, ask_for_models, last_known_models
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.planning.local_profile import profile_of
from chatui.engines.planning.profile import Profile
from chatui.engines.sources.catalogue import CatalogueEntry, models_on_disk
from chatui.engines.sources.catalogue.folders import added_folders

Record = dict[str, Any]
_HEADINGS = ("NAME", "SIZE", "PARAMS", "FORMAT", "CONTEXT", "TEMPLATE", "ENGINE")
_RIGHT_ALIGNED = ("SIZE", "PARAMS", "CONTEXT")


@click.command("models")
@click.argument("words", metavar="[FILTER]", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
@click.option("--refresh", is_flag=True, help="Ask the servers for their models, instead of using their last answer.")
def models_command(words: tuple[str, ...], as_json: bool, refresh: bool) -> None:
    """List the models on this machine and on your servers. FILTER is matched loosely against their names."""
    cache_dir, query, reporter = read_config().values.get("cache_dir"), " ".join(words), Reporter(sys.stderr)
    monitor = Monitor(reporter)
    models: list[CatalogueEntry | Record] = [*models_on_disk(added_folders()), *_served(refresh, cache_dir, monitor)]
    models = fuzzy.matches(models, query, _texts)
    records = []
    for done, model in enumerate(models):
        monitor.report(Progress("Reading the models", done, len(models)))
        records.append(_local_record(model, cache_dir) if isinstance(model, CatalogueEntry) else model)
    reporter.wipe()
    if as_json:
        click.echo(json.dumps(records, indent=2))
    elif records:
        click.echo("\n".join(_table(records)))
    elif query:
        reporter.write("No model matches. Leave out the filter to see them all.\n")
    else:
        reporter.write("No models yet. Fetch one with: chatui pull HuggingFaceTB/SmolLM2-360M-Instruct\n")


def _texts(model: CatalogueEntry | Record) -> tuple[str, str]:
    if isinstance(model, CatalogueEntry):
        return model.label, f"{model.name} {model.place} {model.format}"
    return model["name"], model["source"]


def _served(refresh: bool, cache_dir: str | None, monitor: Monitor) -> Iterator[Record]:
    def listing(endpoint: Endpoint) -> list[ServedModel]:
        known = last_known_models(endpoint, cache_dir)
        if refresh:
            try:
                return ask_for_models(endpoint, cache_dir)
            except ChatuiError as error:
                monitor.notice(str(error))
        elif known is None:
            monitor.notice(f"{endpoint.name} has not been asked for its models yet. Add --refresh.")
        return known or []

    endpoints = read_endpoints()
    with ThreadPoolExecutor() as pool:
        for endpoint, models in zip(endpoints, pool.map(listing, endpoints), strict=True):
            for model in models:
                profile = Profile(engine="remote", context=model.context)
                yield {"name": f"{endpoint.url}#{model.id}", "path": None, "source": endpoint.name} | _facts(profile)


def _local_record(model: CatalogueEntry, cache_dir: str | None) -> Record:
    profile, fault = Profile(), model.fault
    if model.complete and not fault:
        try:
            profile = profile_of(model.path, cache_dir)
        except ChatuiError as error:
            fault = str(error)
    own = {
        "size": model.size,
        "complete": model.complete,
        "format": formatting.file_format(model.format, profile.stored_quant),
    }
    record = {"name": model.name, "path": str(model.path), "source": model.place} | _facts(profile) | own
    if not fault and not profile.engine:
        fault = profile.reason or None
    return record | {"fault": fault}


def _facts(profile: Profile) -> Record:
    return {
        "size": 0,
        "complete": True,
        "format": None,
        "parameters": profile.parameters or None,
        "context": profile.context or None,
        "chat_template": profile.has_template,
        "engine": profile.engine or None,
        "fault": None,
    }


def _table(records: list[Record]) -> Iterator[str]:
    rows = [_HEADINGS, *map(_cells, records)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(_HEADINGS))]
    for row in rows:
        cells = (
            text.rjust(width) if heading in _RIGHT_ALIGNED else text.ljust(width)
            for heading, text, width in zip(_HEADINGS, row, widths, strict=True)
        )
        yield "  ".join(cells).rstrip()


def _cells(record: Record) -> tuple[str, ...]:
    state = "none" if record["parameters"] else "unreadable"
    if not record["complete"]:
        state = "incomplete"
    cells = (
        one_line(record["name"], 4096),
        record["size"] and formatting.size(record["size"]),
        record["parameters"] and formatting.magnitude(record["parameters"]),
        record["format"] and one_line(record["format"]),
        record["context"] and f"{record['context']:,}",
        {True: "yes", False: "no", None: ""}[record["chat_template"]],
        record["engine"] or state,
    )
    return tuple(cell or "-" for cell in cells)
