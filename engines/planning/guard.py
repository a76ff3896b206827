"""The memory guard, which stops a download or a load that cannot fit, and says what would."""

from dataclasses import replace
from typing import TYPE_CHECKING

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.core.units import size, sizes_apart
from chatui.engines.planning.engine_choice import OUTSIDE_ENGINES
from chatui.engines.planning.estimates import expected_plan, nearest_that_fits
from chatui.engines.planning.machine import Machine, start_gpu
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.planner import make_plan
from chatui.engines.planning.profile import Profile
from chatui.engines.sources.hub.names import HubName

if TYPE_CHECKING:
    from chatui.engines.sources.hub.repos import Repo

_OVERRIDE = "To try all the same, add --ignore-memory, or choose it in the model picker."
_INT4_BYTES_PER_BILLION = 0.6e9
_WEIGHTS_SHARE = 0.7  # Of the free memory, in the advice on a model's size. The rest is for the KV cache.
_SHARE_AFTER_FAILURE = 0.85  # A plan that seemed to fit and did not must shrink to at most this.


def check_download(
    machine: Machine, options: LoadOptions, monitor: Monitor, model: HubName, repo: "Repo", names: list[str]
) -> None:
    from chatui.engines.planning.hub_profile import inspect_hub_model  # Slow to import, and rarely needed.

    found = inspect_hub_model(repo, names, monitor)
    if reason := found.refusal(options):
        raise ChatuiError(f"{model} was not downloaded. {reason}")
    plan = expected_plan(found.profile, machine, options)
    if plan and not plan.fits and not options.ignore_memory:
        raise _refusal(str(model), plan, options, " Nothing was downloaded.")


def plan_load(name: str, profile: Profile, machine: Machine, options: LoadOptions, monitor: Monitor) -> Plan:
    """The plan to build from, with its GPU started and its notices told. Raises `ChatuiError` if it does not fit."""
    plan = make_plan(profile, machine, options)
    # The size of a model with its own code is only a guess, and one that no engine runs has a better error to come.
    is_size_known = profile.engine in ("native", "transformers", *OUTSIDE_ENGINES)
    if is_size_known and not plan.fits and not options.ignore_memory:
        raise _refusal(name, plan, options)
    # Starting takes seconds, so it comes after the refusal. It measures the free memory exactly.
    if plan.gpu and plan.engine not in OUTSIDE_ENGINES:
        plan = make_plan(profile, start_gpu(machine, options, monitor), options)
    for notice in plan.notices:
        monitor.notice(notice)
    return plan


def replan(name: str, failed: Plan, machine: Machine, options: LoadOptions, monitor: Monitor) -> Plan:
    """For what is left of the machine after a build has failed. Only new notices are told."""
    plan = make_plan(failed.profile, machine, options)
    if not plan.fits and not options.ignore_memory:
        raise _refusal(name, plan, options)
    for notice in plan.notices:
        if notice not in failed.notices:
            monitor.notice(notice)
    return plan


def shortfall(profile: Profile, machine: Machine, options: LoadOptions) -> tuple[str, Plan | None] | None:
    """If the model does not fit: a sentence to follow its name, and the nearest plan that does fit."""
    plan = expected_plan(profile, machine, options)
    if plan is None or plan.fits:
        return None
    return _needs(plan), nearest_that_fits(plan, options)


def settings_of(plan: Plan) -> str:
    precision = "unquantized" if plan.quant == "none" else f"as {plan.quant}"
    cache = " in an int8 KV cache" if plan.kv_cache == "int8" else ""
    return f"{precision} with {plan.context:,} tokens of context{cache}"


def out_of_memory_error(name: str, plan: Plan) -> ChatuiError:
    """For a native load that ran out of memory all the same. The cache starts empty, so a smaller one is no cure."""
    flags = _flags_that_fit(plan)
    advice = (
        f"It should fit with {' or '.join(flags)}." if flags else "Close other programs, or choose a smaller model."
    )
    where = f" on {plan.gpu.name}" if plan.gpu else ""
    return ChatuiError(
        f"There is not enough memory{where} for {name}, which needs about {size(_bytes_at_load(plan))} "
        f"to load. {advice}"
    )


def _needs(plan: Plan) -> str:
    if plan.total <= plan.free_bytes:  # A split that leaves too much to the CPU.
        needed, free = sizes_apart(plan.ram_bytes, plan.machine.free_bytes)
        return f"needs about {needed} of RAM {settings_of(plan)}, but only {free} is free."
    needed, free = sizes_apart(plan.total, plan.free_bytes)
    where = ""
    if plan.gpu and plan.gpu.backend.has_own_memory:
        where = f" on {plan.gpu.name}" if plan.place == "gpu" else " in RAM and GPU memory together"
    return f"needs about {needed} {settings_of(plan)}, but only {free} is free{where}."


def _refusal(name: str, plan: Plan, options: LoadOptions, outcome: str = "") -> ChatuiError:
    if other := nearest_that_fits(plan, options):
        quant = "auto" if other.quant == plan.profile.stored_quant else other.quant
        cache = " --kv-cache int8" if other.kv_cache == "int8" else ""
        advice = f"It would fit in {size(other.total)} with --quant {quant} --context {other.context}{cache}."
    else:
        billions = _WEIGHTS_SHARE * plan.free_bytes / _INT4_BYTES_PER_BILLION
        count = f"{billions:.0f}" if billions >= 10 else f"{billions:.1f}"
        advice = f"Models of up to about {count}B parameters would fit at 4 bits."
    return ChatuiError(f"{name} {_needs(plan)}{outcome} {advice} {_OVERRIDE}")


def _bytes_at_load(plan: Plan) -> int:
    return plan.gpu_bytes - plan.gpu_cache if plan.gpu else plan.total - plan.cache


def _flags_that_fit(plan: Plan) -> list[str]:
    """The smallest change of each flag that should be enough by itself."""
    free = plan.gpu.free_bytes if plan.gpu else plan.machine.free_bytes
    room = min(free, _SHARE_AFTER_FAILURE * _bytes_at_load(plan))
    groups = []
    if not plan.profile.stored_quant:
        groups.append({f"--quant {quant}": replace(plan, quant=quant) for quant in ("int8", "int4")})
    if plan.gpu and plan.gpu.backend.has_own_memory:
        counts = range((plan.gpu_layers or plan.profile.layers) - 1, 0, -1)
        groups.append({f"--gpu-layers {count}": replace(plan, place="split", gpu_layers=count) for count in counts})
    flags = []
    for group in groups:
        if flag := next((flag for flag, other in group.items() if _bytes_at_load(other) <= room), None):
            flags.append(flag)
    if plan.gpu:
        flags.append("--device cpu")
    return flags
