"""What the model picker shows: the plan that a load will follow, and the plans that the user could choose instead."""

from collections.abc import Iterator
from dataclasses import replace

from chatui.engines.core.options import USUAL_CONTEXT, LoadOptions
from chatui.engines.planning.machine import Machine
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.planner import halvings, make_plan, plan_at, wanted_context
from chatui.engines.planning.profile import Profile

# Quantizing a quantized model again is offered only if it shrinks to under this share.
_WORTHWHILE_SHARE = 0.8


def expected_plan(profile: Profile, machine: Machine, options: LoadOptions) -> Plan | None:
    """The plan that a load will follow. None if the model's size is unknown, or no engine runs it."""
    return make_plan(profile, machine, options) if _quants(profile) else None


def choices(profile: Profile, machine: Machine, options: LoadOptions) -> list[Plan]:
    """A plan for each quantization that is worth choosing, the largest first, at the wanted context.

    A load may allow a longer one, but that costs nothing until a chat uses it.
    """
    context = wanted_context(profile, options)
    return [plan_at(profile, machine, options, quant, context) for quant in _quants(profile)]


def nearest_that_fits(refused: Plan, options: LoadOptions) -> Plan | None:
    if options.kv_cache == "float":  # The int8 cache is the smallest loss, so it is worth proposing all the same.
        options = replace(options, kv_cache="auto")
    plans = (plan_at(refused.profile, refused.machine, options, *setting) for setting in _smaller(refused, options))
    return next((plan for plan in plans if plan.fits), None)


def _smaller(refused: Plan, options: LoadOptions) -> Iterator[tuple[str, int]]:
    """Quantizations and contexts, in the planner's order: precision gives way before the usual context does."""
    profile = refused.profile
    weights = {quant: profile.sizes[quant].at(refused.bf16).total for quant in _quants(profile)}
    lighter = [quant for quant in weights if weights[quant] < refused.weights]
    quants = [refused.quant, *lighter]
    long_contexts = halvings(wanted_context(profile, options), USUAL_CONTEXT)
    for quant in quants:
        for context in long_contexts:
            yield quant, context
    for context in halvings(long_contexts[-1])[1:]:
        yield quants[-1], context


def _quants(profile: Profile) -> list[str]:
    if not profile.engine:
        return []
    stored = profile.stored_quant
    if stored not in profile.sizes:
        return list(profile.sizes)
    limit = _WORTHWHILE_SHARE * profile.sizes[stored].float16.total
    return [stored, *(quant for quant, sizes in profile.sizes.items() if sizes.float16.total < limit)]
