"""Finding and reading models, building prompts, sampling and generating.

The names in `__all__` are the Python API. Each is imported on first use, so importing this package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chatui.engines.core.errors import ChatuiError
    from chatui.engines.core.events import Reply, Text
    from chatui.engines.core.messages import Control, Message, Request
    from chatui.engines.core.model import Model
    from chatui.engines.core.options import LoadOptions, Sampling
    from chatui.engines.core.pictures import Picture
    from chatui.engines.core.tools import Tool, ToolCall
    from chatui.engines.loader import load

__all__ = [
    "ChatuiError",
    "Control",
    "LoadOptions",
    "Message",
    "Model",
    "Picture",
    "Reply",
    "Request",
    "Sampling",
    "Text",
    "Tool",
    "ToolCall",
    "load",
]

_MODULES = {
    "ChatuiError": "core.errors",
    "Control": "core.messages",
    "LoadOptions": "core.options",
    "Message": "core.messages",
    "Model": "core.model",
    "Picture": "core.pictures",
    "Reply": "core.events",
    "Request": "core.messages",
    "Sampling": "core.options",
    "Text": "core.events",
    "Tool": "core.tools",
    "ToolCall": "core.tools",
    "load": "loader",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
