"""What each operation of `Ops` reads and writes, by parameter name. A new operation needs a row here."""

import inspect
from dataclasses import dataclass
from typing import Any

from chatui.kernels.ops import Ops


@dataclass(frozen=True)
class Effects:
    """Buffers, constants and pools. Matrices are left out, since nothing writes them."""

    reads: tuple[str, ...]
    writes: tuple[str, ...]


EFFECTS = {
    "embed": Effects(reads=(), writes=("out",)),
    "norm": Effects(reads=("x", "weight"), writes=("out",)),
    "linear": Effects(reads=("x",), writes=("projections",)),
    "rotate": Effects(reads=("x", "rope_table"), writes=("x",)),
    "store": Effects(reads=("keys", "values"), writes=("cache",)),
    "attend": Effects(reads=("queries", "cache", "sinks"), writes=("out",)),
    "activate": Effects(reads=("x",), writes=("out",)),
    "gate": Effects(reads=("gate", "up"), writes=("out",)),
    "clamped_swiglu": Effects(reads=("gate", "up"), writes=("out",)),
    "copy_heads": Effects(reads=("out", "x"), writes=("out",)),
    "add": Effects(reads=("out", "x"), writes=("out",)),
    "scale": Effects(reads=("x",), writes=("out",)),
    "softcap": Effects(reads=("x",), writes=("out",)),
    "gather": Effects(reads=("x",), writes=("out",)),
    "route": Effects(reads=("logits", "sigmoid_bias"), writes=("choice",)),
    "expert_linear": Effects(reads=("x", "choice"), writes=("out",)),
    "add_expert_bias": Effects(reads=("out", "bias", "choice"), writes=("out",)),
    "combine": Effects(reads=("x", "choice"), writes=("out",)),
    "convolve": Effects(reads=("x", "taps", "bias", "history"), writes=("out", "history")),
    "delta_rule": Effects(
        reads=("qkv", "decay", "beta_logits", "rate", "decay_bias", "state"), writes=("out", "state")
    ),
    "selective_scan": Effects(reads=("xbc", "time_step", "head_constants", "state"), writes=("out", "state")),
}


@dataclass(frozen=True)
class Call:
    """One use of an operation."""

    operation: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def reads(self) -> list[Any]:
        return self._values_of(EFFECTS[self.operation].reads)

    def writes(self) -> list[Any]:
        return self._values_of(EFFECTS[self.operation].writes)

    def _values_of(self, parameters: tuple[str, ...]) -> list[Any]:
        signature = inspect.signature(getattr(Ops, self.operation))
        given = signature.bind(None, *self.arguments, **self.keywords).arguments
        return flattened([given[name] for name in parameters if given.get(name) is not None])


def flattened(value: object) -> list[Any]:
    """The items of nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flattened(item)]
    return [value]
