"""Stops a load that cannot fit before it begins, and before its download."""

import os
from contextlib import suppress

from chatui.engines.core.contract import ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.paths import user_path
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.core.units import size, sizes_apart
from chatui.engines.planning.estimates import Estimate, expected, nearest_that_fits
from chatui.engines.planning.local_profile import profile_of
from chatui.engines.planning.machine import Machine, this_machine
from chatui.engines.planning.profile import Profile
from chatui.engines.sources.hub.cache import snapshots
from chatui.engines.sources.hub.names import parse_hub_name
from chatui.engines.sources.names import downloaded
from chatui.engines.sources.ollama import find_ollama_model

_OVERRIDE = "To try all the same, add --ignore-memory, or choose it in the model picker."


def check_before_download(name: str, options: LoadOptions, monitor: Monitor) -> None:
    """Does nothing for a model that is on disk."""
    model = parse_hub_name(name)
    if options.ignore_memory or model is None or os.path.exists(user_path(name)) or downloaded(model):  # noqa: PTH110
        return
    if find_ollama_model(name.strip()) or (snapshots(model.repo) and not model.tag):
        return  # What the cache holds may be an adapter or a checkpoint, which needs no network.
    from chatui.engines.planning.hub_profile import offer_of
    from chatui.engines.sources.hub.repos import look_up

    monitor.report(Progress(f"Looking up {model.repo}"))
    profile = offer_of(model, look_up(model.repo, monitor), monitor).profile
    if profile.reason and not profile.engine:
        raise ChatuiError(f"{model} was not downloaded. {profile.reason}")
    _refuse(str(model), profile, options, " Nothing was downloaded.")


def check_before_load(source: ModelSource, options: LoadOptions) -> None:
    if options.ignore_memory or options.code:
        return
    profile = Profile()
    with suppress(ChatuiError):  # The load itself explains damage.
        profile = profile_of(source.path, options.cache_dir)
    _refuse(source.name, profile, options)


def shortfall(profile: Profile, machine: Machine, options: LoadOptions) -> tuple[str, Estimate | None] | None:
    """If the model does not fit: words for that, to follow its name, and the nearest settings that do fit."""
    needed = expected(profile, machine, options)
    if needed is None or needed.fits:
        return None
    total, free = sizes_apart(needed.total, machine.free_bytes)
    if machine.card_bytes:
        free += f" and {size(machine.card_bytes)} on the GPU"
    text = f"needs about {total} {settings_of(needed)}, but only {free} is free."
    return text, nearest_that_fits(profile, machine, options, needed)


def settings_of(estimate: Estimate) -> str:
    precision = "unquantized" if estimate.quant == "none" else f"as {estimate.quant}"
    return f"{precision} with {estimate.context:,} tokens of context"


def _refuse(name: str, profile: Profile, options: LoadOptions, outcome: str = "") -> None:
    machine = this_machine(options)
    if (lack := shortfall(profile, machine, options)) is None:
        return
    text, other = lack
    if other:
        quant = "auto" if other.quant == profile.stored_quant else other.quant
        advice = f"It would fit in {size(other.total)} with --quant {quant} --context {other.context}."
    else:
        room = 0.7 * (machine.free_bytes + machine.card_bytes) / 0.6e9  # At 4 bits, with space left for the cache.
        advice = f"Models of up to about {room:.{0 if room >= 10 else 1}f}B parameters would fit at 4 bits."
    raise ChatuiError(f"{name} {text}{outcome} {advice} {_OVERRIDE}")
