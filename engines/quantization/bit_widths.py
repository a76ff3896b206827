"""How many bits each matrix gets when chatui quantizes a model. Names and shapes decide, so a plan can know it."""

import heapq
import math
import re
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from chatui.engines.models.decoder import EMBEDDING, HEAD
from chatui.engines.models.specs import Architecture, ExpertsSpec

BITS_PER_WEIGHT = {"int8": 8.5, "int4": 4.5}
_LAYER = re.compile(r"\.layers\.(\d+)\.")
# MoE routers and gates, and DeltaNet's gates, are small and sensitive, so they stay floats.
_FLOATS = (".mlp.gate.weight", ".shared_expert_gate.weight", ".in_proj_a.weight", ".in_proj_b.weight")
# Each kind's share of the KL divergence at four bits, in percent. It hardly depends on the matrix's size. The first
# row is the mean over SmolLM2's three sizes, from gradients; the second adds up the roles that those matrices combine.
_SENSITIVITY = {
    **{"q_proj": 4, "k_proj": 6, "v_proj": 13, "o_proj": 6, "gate_proj": 15, "up_proj": 22, "down_proj": 30},
    **{"in_proj_qkv": 23, "in_proj": 23, "kv_a_proj": 19, "q_a_proj": 4, "q_nope_proj": 4, "q_rope_proj": 4},
}
_OTHER_SENSITIVITY = 10
_MLP = ("gate_proj", "up_proj", "down_proj")


class Width(NamedTuple):
    bits: int
    group: int

    @property
    def bits_per_weight(self) -> float:
        return self.bits + 16 / self.group


INT8 = Width(8, 32)
UNIFORM_INT4 = Width(4, 32)
"""For a device or an engine that cannot mix widths."""
NARROWEST, WIDEST = Width(4, 64), Width(6, 64)

Shapes = Mapping[str, tuple[int, int]]


@cache
def layer_of(name: str) -> int | None:
    found = _LAYER.search(name)
    return int(found[1]) if found else None


def share_read(arch: Architecture, name: str) -> float:
    """How much of a matrix one decode step reads."""
    layer = layer_of(name)
    if layer is None:
        is_lookup_table = ".embed_tokens" in name and not (arch.tied and name == EMBEDDING)
        return 0 if is_lookup_table else 1
    if layer == arch.layers:  # The MTP head runs only for drafts.
        return 0
    if ".experts." not in name:
        return 1
    experts = next(spec for _, spec in arch.modules(ExpertsSpec))
    return experts.router.top_k / experts.count


def bit_widths(arch: Architecture, shapes: Shapes, quant: str, can_mix: bool = True) -> dict[str, Width]:
    """A matrix that is not listed stays floats."""
    names = [] if quant == "none" else [name for name in shapes if not name.endswith(_FLOATS)]
    if quant != "int4":
        return dict.fromkeys(names, INT8)
    uniform = {name: INT8 if layer_of(name) is None else UNIFORM_INT4 for name in names}
    return _mixed(arch, shapes, uniform) if can_mix else uniform


def _mixed(arch: Architecture, shapes: Shapes, uniform: dict[str, Width]) -> dict[str, Width]:
    """No larger than `uniform`, in all and for a token. What that leaves goes where a bit saves the most KL."""
    widths = {name: WIDEST if layer_of(name) is None else NARROWEST for name in uniform}
    sizes = {name: math.prod(shapes[name]) for name in uniform}
    shares = {name: share_read(arch, name) for name in uniform}
    saved = {name: sizes[name] * (uniform[name].bits_per_weight - widths[name].bits_per_weight) for name in uniform}
    spare, spare_read = sum(saved.values()), sum(saved[name] * shares[name] for name in uniform)
    queue = [(-_sensitivity(arch, name) / sizes[name], name) for name in uniform if widths[name] == NARROWEST]
    heapq.heapify(queue)
    while queue:
        gain, name = heapq.heappop(queue)
        if gain == 0 or sizes[name] > spare or sizes[name] * shares[name] > spare_read:
            continue
        spare, spare_read = spare - sizes[name], spare_read - sizes[name] * shares[name]
        widths[name] = Width(widths[name].bits + 1, NARROWEST.group)
        if widths[name] != WIDEST:
            heapq.heappush(queue, (gain / 4, name))  # A bit halves the error, and the KL goes with its square.
    return widths


def _sensitivity(arch: Architecture, name: str) -> float:
    """Later layers matter more, and the first and last MLPs most of all."""
    layer, kind = layer_of(name) or 0, name.split(".")[-2]
    if layer == arch.layers:  # The MTP head only drafts.
        return 0
    factor = 0.6 + 0.8 * layer / arch.layers
    if kind in _MLP and layer in (0, arch.layers - 1):
        factor *= 2.5
    return factor * _SENSITIVITY.get(kind, _OTHER_SENSITIVITY)


def head_name(arch: Architecture) -> str:
    return EMBEDDING if arch.tied else HEAD
