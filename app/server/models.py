"""What the server asks of whoever holds its models: the pool of `chatui serve`, or the app."""

from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from chatui.app.server.errors import ApiError
from chatui.engines.core.model import Model
from chatui.engines.worker import Worker

DEFAULT_NAMES = ("", "default")


class Listed(NamedTuple):
    name: str
    context: int = 0
    """If it is loaded."""


class Lease(NamedTuple):
    model: Model
    worker: Worker


class Models(Protocol):
    async def listed(self) -> list[Listed]:
        """The default comes first."""

    async def find(self, name: str) -> str:
        """The name as it is listed. Raises `not_found`."""

    def lease(self, name: str) -> AbstractAsyncContextManager[Lease]:
        """Waits until the model is loaded, and keeps it so."""


def served_name(name: str) -> str:
    """A client neither learns nor names a path, so a model that is known by one goes by its last part."""
    return name.rpartition("/")[2].removesuffix(".gguf") if name.startswith("/") else name


def not_found(name: str, advice: str) -> ApiError:
    problem = "The request names no model" if name in DEFAULT_NAMES else f"There is no model {name!r:.100} here"
    return ApiError(404, "model_not_found", f"{problem}. {advice}")
