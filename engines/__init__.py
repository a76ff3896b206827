"""Finding and reading models, building prompts, sampling and generating.

The names in `__all__` are the Python API. Each is imported on first use, so importing this package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chatui.engines.core.conversation import Control, Message, Reply, Request, Text
    from chatui.engines.core.errors import ChatuiError
    from chatui.engines.core.model import Model
    from chatui.engines.core.options import LoadOptions, Sampling
    from chatui.engines.loader import load

__all__ = ["ChatuiError", "Control", "LoadOptions", "Message", "Model", "Reply", "Request", "Sampling", "Text", "load"]

_HOMES = {
    "ChatuiError": "core.errors",
    "LoadOptions": "core.options",
    "Sampling": "core.options",
    "Model": "core.model",
    "load": "loader",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'core.conversation')}"), name)
