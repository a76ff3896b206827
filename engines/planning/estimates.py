"""The memory and the speed of a model on a machine."""

from dataclasses import dataclass

from chatui.engines.core.options import DEFAULT_CONTEXT, SMALLEST_CONTEXT, LoadOptions
from chatui.engines.planning.machine import Machine
from chatui.engines.planning.profile import Profile

# Beside the weights and the cache: the interpreter and a step's buffers, the tokenizer, and torch where it runs.
BASE_BYTES = 65_000_000
BYTES_PER_VOCABULARY_ENTRY = 600
TORCH_BYTES = 500_000_000
# The share of the bandwidth that a step reaches, and what each token costs whatever the model's size.
_PACE = {"c": (0.85, 0.0006), "card": (0.65, 0.001), "torch": (0.5, 0.005)}


@dataclass(frozen=True)
class Estimate:
    """With the context full. `place` is "cpu", "gpu", "split" between the two, or empty if the model does not fit."""

    quant: str
    context: int
    sixteen_bits: bool
    weights: int
    cache: int
    total: int
    place: str
    tokens_per_s: float | None
    """Early in a chat. `None` where the bandwidth is not known."""

    @property
    def fits(self) -> bool:
        return bool(self.place)


def estimate(profile: Profile, machine: Machine, options: LoadOptions, quant: str, context: int) -> Estimate:
    is_native = _runs_natively(profile, options)
    runs_c = is_native and machine.runs_c_kernels and not machine.card_bytes
    working = BASE_BYTES + BYTES_PER_VOCABULARY_ENTRY * profile.vocabulary + (0 if runs_c else TORCH_BYTES)
    sizes, sixteen = profile.sizes[quant], options.bf16
    if sixteen is None:  # On a CPU, torch is quicker in float32, and takes that where it fits.
        sixteen = runs_c or machine.card_bytes > 0 or sizes.weights[False] + working > machine.free_bytes
    weights = sizes.weights[sixteen]
    cache = profile.cache_values * context * (2 if sixteen else 4) + profile.state_bytes
    total, card = weights + cache + working, machine.card_bytes if is_native else machine.all_cards_bytes
    on_card = min(card / total, 1)
    place = "" if total > machine.free_bytes + card else "cpu" if not card else "gpu" if on_card == 1 else "split"
    parts = [
        (on_card, machine.card_bandwidth, "card" if is_native else "torch"),
        (1 - on_card, machine.bandwidth, "c" if is_native and machine.runs_c_kernels else "torch"),
    ]
    speed = None
    if all(bandwidth for share, bandwidth, _ in parts if share):
        step = sizes.step[sixteen]
        speed = 1 / sum(share * (step / rate / _PACE[kind][0] + _PACE[kind][1]) for share, rate, kind in parts if share)
    return Estimate(quant, context, sixteen, weights, cache, total, place, speed)


def choices(profile: Profile, machine: Machine, options: LoadOptions) -> list[Estimate]:
    """Each quantization that is worth choosing, the largest first, at the chosen context."""
    context = wanted_context(profile, options)
    return [estimate(profile, machine, options, quant, context) for quant in _quants(profile, options)]


def expected(profile: Profile, machine: Machine, options: LoadOptions) -> Estimate | None:
    """What a load will choose: it lowers the precision and the context, unless they are set, until the model fits."""
    if not (quants := _quants(profile, options)):
        return None
    if options.quant in profile.sizes:
        quants = [options.quant]
    elif profile.stored_quant in quants:
        quants = [profile.stored_quant]
    elif _runs_natively(profile, options) and machine.runs_c_kernels and not machine.card_bytes:
        quants = quants[1:] or quants
    context = wanted_context(profile, options)
    least = options.context or min(SMALLEST_CONTEXT, context)
    smallest = [estimate(profile, machine, options, quant, least) for quant in quants]
    best = next((one for one in smallest if one.place in ("cpu", "gpu")), smallest[-1])
    while context > least:
        if (longer := estimate(profile, machine, options, best.quant, context)).place == best.place and best.fits:
            return longer
        context //= 2
    return best


def nearest_that_fits(profile: Profile, machine: Machine, options: LoadOptions, refused: Estimate) -> Estimate | None:
    """The context gives way before the precision does."""
    for quant in _quants(profile, options):
        context = wanted_context(profile, options)
        while profile.sizes[quant].weights[refused.sixteen_bits] <= refused.weights:
            if (candidate := estimate(profile, machine, options, quant, context)).fits:
                return candidate
            if context <= SMALLEST_CONTEXT:
                break
            context = max(context // 2, SMALLEST_CONTEXT)
    return None


def wanted_context(profile: Profile, options: LoadOptions) -> int:
    return options.context or min(DEFAULT_CONTEXT, profile.context or DEFAULT_CONTEXT)


def _runs_natively(profile: Profile, options: LoadOptions) -> bool:
    return profile.engine == "native" and options.engine != "transformers"


def _quants(profile: Profile, options: LoadOptions) -> list[str]:
    sizes = profile.sizes if profile.engine else {}
    if sizes and (stored := profile.stored_quant):  # Quantizing it again is worth it only to save much memory.
        return [stored, *(quant for quant in sizes if sizes[quant].weights[1] < 0.8 * sizes[stored].weights[1])]
    return list(sizes)
