"""From `URL#MODEL` to a model that is ready to answer."""

from __future__ import annotations

import difflib
from dataclasses import asdict
from typing import TYPE_CHECKING

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress

if TYPE_CHECKING:
    from chatui.engines.backends.remote.endpoints import Endpoint
    from chatui.engines.backends.remote.model_list import ServedModel
    from chatui.engines.core.model import Model

_LOCAL_ONLY = ("device", "quant", "bf16", "threads")
_NAMES_SHOWN = 5


def is_remote(name: str, options: LoadOptions) -> bool:
    if "://" not in name and options.engine != "remote":  # Spares a local load the imports below.
        return False
    from chatui.engines.backends.remote.endpoints import is_server_address

    return options.engine == "remote" or is_server_address(name)


def open_remote(name: str, options: LoadOptions, monitor: Monitor) -> Model:
    from chatui.engines.backends.remote.endpoints import split_name
    from chatui.engines.backends.remote.model import RemoteModel

    endpoint, wanted = split_name(name)
    monitor.report(Progress(f"Connecting to {endpoint.host}"))
    served = _find_model(endpoint, wanted, options.cache_dir, monitor)
    chosen, defaults = asdict(options), asdict(LoadOptions())
    if unused := [key for key in _LOCAL_ONLY if chosen[key] != defaults[key]]:
        monitor.notice(f"The server decides how its model runs, so these have no effect: {', '.join(unused)}.")
    if endpoint.url.startswith("http:") and not endpoint.is_loopback:
        also = " and your key" if endpoint.key_env else ""
        monitor.notice(f"Your messages{also} go to {endpoint.host} unencrypted.")
    context = min(filter(None, (options.context, served.context)), default=0)
    return RemoteModel(endpoint, served, context, options.cache_dir)


def _find_model(endpoint: Endpoint, wanted: str, cache_dir: str | None, monitor: Monitor) -> ServedModel:
    from chatui.engines.backends.remote.errors import Refused, Unreachable
    from chatui.engines.backends.remote.model_list import ServedModel, ask_for_models

    endpoint.key()  # Raises if it is missing.
    try:
        models = ask_for_models(endpoint, cache_dir, check=monitor.check)
    except ChatuiError as error:
        status = error.status if isinstance(error, Refused) else None
        if not wanted or isinstance(error, Unreachable) or status == 401:
            raise
        if status != 404:  # A server need not list its models.
            monitor.notice(f"The server's list of models could not be read, so {wanted} is taken as it is. {error}")
        models = []
    if found := next((model for model in models if model.id in (wanted, f"{wanted}:latest")), None):
        return found
    if len(models) == 1 and not wanted:
        return models[0]
    names = [model.id for model in models]
    nearest = ", ".join(difflib.get_close_matches(wanted, names, _NAMES_SHOWN, 0) if wanted else names[:_NAMES_SHOWN])
    if not wanted:
        raise ChatuiError(f"Name the model, as in {endpoint.url}#NAME. That server lists {nearest or 'none'}.")
    if names:
        monitor.notice(f"{endpoint.host} does not list {wanted}, but may still take that name. It lists {nearest}.")
    return ServedModel(wanted, models[0].context if len(models) == 1 else 0, models[0].server if models else "")
