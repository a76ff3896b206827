"""From weights and a plan to an engine that is ready for its first token."""

import itertools
from collections.abc import Callable
from typing import cast

from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.core.contract import EngineInfo, Wanted
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.hardware import Device
from chatui.engines.models.allocator import Workshop
from chatui.engines.models.architecture import Architecture
from chatui.engines.models.decoder import Decoder, take_inventory
from chatui.engines.models.weights import Weights
from chatui.engines.planning.planner import Plan, is_on_card
from chatui.kernels.cuda import STEP_CLASSES
from chatui.kernels.ops import DeviceMatrix, Ops
from chatui.kernels.split import SplitOps

STATE_VERSION = 1  # Raise it when a change to the kernels' results outdates the states that users have saved.


class SplitWorkshop(Workshop):
    """A layer asks for its cache after a matrix, so the cache goes to the same side."""

    def __init__(self, ops: Ops, weights: Weights, model: Architecture, plan: Plan, placed: Callable[[], None]) -> None:
        super().__init__(ops, weights, plan.context, placed)
        self._model, self._gpu_layers = model, plan.gpu_layers or 0

    def matrix(self, name: str, rows: int, columns: int) -> DeviceMatrix:
        split = cast(SplitOps, self.ops)
        split.placing_on = split.card if is_on_card(self._model, name, self._gpu_layers) else split.host
        return super().matrix(name, rows, columns)


def build_engine(
    model: Architecture, weights: Weights, key: str, device: Device, plan: Plan, monitor: Monitor, host: Device | None
) -> NativeEngine:
    """`key` names the weights. `host` takes the layers that the plan leaves off the card."""
    placed, total = itertools.count(1), len(take_inventory(model).matrices)

    def report() -> None:
        monitor.report(Progress("Loading", next(placed), total))

    ops = device.open(plan.chunk_tokens, monitor)
    try:
        if host:
            ops = cast(Ops, SplitOps(ops, host.open(plan.chunk_tokens, monitor)))
            workshop: Workshop = SplitWorkshop(ops, weights, model, plan, report)
        else:
            workshop = Workshop(ops, weights, plan.context, report)
        decoder = Decoder(workshop, model)
        info = EngineInfo(
            engine="native",
            device=ops.device,
            kernels=ops.name,
            quant=plan.quant,
            bf16=device.sixteen_bits,
            weight_bytes=workshop.weight_bytes,
            context=plan.context,
            vocab_size=model.vocabulary,
            threads=device.threads,
        )
        engine = NativeEngine(decoder, workshop, info, f"{STATE_VERSION}-{key}-{ops.name}-{_state_form(device, plan)}")
        if device.name != "cpu":
            _warm_up(engine, device, monitor)
    except BaseException:
        ops.close()
        raise
    return engine


def _state_form(device: Device, plan: Plan) -> str:
    return (
        str(device.sixteen_bits) if device.runs_c_kernels else f"{device.name[:3]}-{device.precision}-{plan.gpu_layers}"
    )


def _warm_up(engine: NativeEngine, device: Device, monitor: Monitor) -> None:
    """Compiles every kernel and captures every graph that a chat will use, and takes the memory of its longest step."""
    longest = min(engine.chunk_tokens, engine.info.context)
    steps: list[tuple[int, Wanted]] = [(1, "last"), (longest, "last")]
    if device.kernels == "triton":
        steps += [(count, "all") for count in range(2, engine.draft_tokens + 2)]
        steps += [(count, "none") for count in STEP_CLASSES if count < longest]
    for done, (count, wanted) in enumerate(steps):
        monitor.report(Progress("Warming up", done, len(steps)))
        engine.compute([0] * count, wanted)
        engine.rewind(0)
