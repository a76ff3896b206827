"""Runs a torch module's forward pass, through torch.compile if that was asked for and works."""

import logging
from typing import Any

import torch
from torch import Tensor

from chatui.engines.core.contract import Engine
from chatui.engines.core.errors import Cancelled, summary
from chatui.engines.core.progress import Monitor, Progress
from chatui.kernels.ops import Ops
from chatui.kernels.torch_layers import PackedLayer

BACKEND = "inductor"
_WARM_UP = ((1, 5, 2, 7, 3), (4,), (6,), (2,))
_LOG = logging.getLogger(__name__)


class Forward:
    """Owns the module, and the kernels of its packed layers."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.ops: Ops | None = None
        self.packed_bytes = 0
        self._compiled: Any = None
        self._steps_only = self._is_warm = False

    @property
    def kernels(self) -> str:
        return self.ops.name if self.ops else "torch"

    @property
    def weight_bytes(self) -> int:
        return self.packed_bytes + sum(int(weight.nbytes) for weight in self.module.parameters())

    def __call__(self, ids: Tensor, **arguments: Any) -> Any:
        if self._compiled is None or (self._steps_only and ids.shape[1] > 1):
            return self.module(ids, **arguments)
        # Compiling again for a new shape would stall a reply for many seconds.
        with torch.compiler.set_stance("eager_on_recompile" if self._is_warm else "default"):
            return self._compiled(ids, **arguments)

    def notice_bypassed_layers(self, monitor: Monitor) -> None:
        """Warns about packed layers whose `weight` the model's code read directly, which dequantizes them."""
        if count := sum(isinstance(layer, PackedLayer) and layer.weight.was_made for layer in self.module.modules()):
            monitor.notice(f"The model's code computes with the weights of {count} packed layer(s) itself, as floats.")

    def compile(self, engine: Engine, monitor: Monitor, *, steps_only: bool) -> None:
        """Compiles by running a few steps. With `steps_only`, prefill stays eager, which halves the compile time."""
        self._compiled, self._steps_only = torch.compile(self.module, dynamic=True, backend=BACKEND), steps_only
        try:
            for done, ids in enumerate(_WARM_UP):
                monitor.report(Progress("Compiling", done, len(_WARM_UP)))
                engine.feed(ids, "last")
        except Cancelled:
            raise
        except Exception as error:
            _LOG.warning("torch.compile failed", exc_info=error)
            self._compiled = None
            monitor.notice(f"torch.compile failed ({summary(error.__cause__ or error)}), so the model runs without it.")
        self._is_warm = True
        engine.rewind(0)

    def close(self) -> None:
        if self._is_warm:
            torch.compiler.reset()  # Its caches hold the module, and would count against the next model's compiling.
        if self.ops:
            self.ops.close()
        self.module = self._compiled = self.ops = None
