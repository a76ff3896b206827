"""Finding and reading models, building prompts, sampling and generating.

The names in `__all__` are the Python API. Each is imported on first use, so importing this package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chatui.engines.conversation import Control, Message, Reply, Request, Text
    from chatui.engines.errors import ChatuiError
    from chatui.engines.loading import load
    from chatui.engines.model import Model
    from chatui.engines.options import LoadOptions, Sampling

__all__ = ["ChatuiError", "Control", "LoadOptions", "Message", "Model", "Reply", "Request", "Sampling", "Text", "load"]

_HOMES = {"ChatuiError": "errors", "LoadOptions": "options", "Sampling": "options", "Model": "model", "load": "loading"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'conversation')}"), name)
