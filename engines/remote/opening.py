"""From `URL#MODEL` to a model that is ready to answer."""

from __future__ import annotations

import difflib
from dataclasses import asdict
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from chatui.engines.errors import ChatuiError
from chatui.engines.monitor import Monitor, Progress
from chatui.engines.options import LoadOptions

if TYPE_CHECKING:
    from chatui.engines.model import Model
    from chatui.engines.remote.endpoints import Endpoint
    from chatui.engines.remote.served import ServedModel

_LOCAL_ONLY = ("device", "quant", "bf16", "threads")
_NAMES_SHOWN = 5


def is_remote(name: str, options: LoadOptions) -> bool:
    if "://" not in name and options.engine != "remote":  # Spares a local load the imports below.
        return False
    from chatui.engines.remote.endpoints import is_server_address

    return options.engine == "remote" or is_server_address(name)


def open_remote(name: str, options: LoadOptions, monitor: Monitor) -> Model:
    from chatui.engines.remote.endpoints import split_name
    from chatui.engines.remote.model import RemoteModel

    endpoint, wanted = split_name(name)
    monitor.report(Progress(f"Connecting to {endpoint.host}"))
    served = _served(endpoint, wanted, options.cache_dir, monitor)
    chosen, defaults = asdict(options), asdict(LoadOptions())
    if unused := [key for key in _LOCAL_ONLY if chosen[key] != defaults[key]]:
        monitor.notice(f"The server decides how its model runs, so these have no effect: {', '.join(unused)}.")
    parts = urlsplit(endpoint.url)
    if parts.scheme == "http" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
        also = " and your key" if endpoint.key_env else ""
        monitor.notice(f"Your messages{also} go to {endpoint.host} unencrypted.")
    return RemoteModel(endpoint, served, min(filter(None, (options.context, served.context)), default=0))


def _served(endpoint: Endpoint, wanted: str, cache_dir: str | None, monitor: Monitor) -> ServedModel:
    from chatui.engines.remote.faults import NotFound
    from chatui.engines.remote.served import ServedModel, ask_for_models

    try:
        models = ask_for_models(endpoint, cache_dir, check=monitor.check)
    except NotFound:
        if not wanted:
            raise
        models = []  # Listing its models is more than a server must do.
    if found := next((model for model in models if model.id == wanted), None):
        return found
    if len(models) == 1 and not wanted:
        return models[0]
    names = [model.id for model in models]
    nearest = ", ".join(difflib.get_close_matches(wanted, names, _NAMES_SHOWN, 0) if wanted else names[:_NAMES_SHOWN])
    if not wanted:
        raise ChatuiError(f"Name the model, as in {endpoint.url}#NAME. That server lists {nearest or 'none'}.")
    if names:
        monitor.notice(f"{endpoint.host} does not list {wanted}, but may still take that name. It lists {nearest}.")
    return ServedModel(wanted, models[0].context, models[0].server) if len(models) == 1 else ServedModel(wanted)
