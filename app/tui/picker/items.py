"""What a row of the picker stands for, and all that is known about it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from chatui.engines.backends.remote.endpoints import Endpoint
from chatui.engines.planning.profile import Profile
from chatui.engines.sources.catalogue import CatalogueEntry
from chatui.engines.sources.hub.names import HubName
from chatui.engines.sources.hub.repos import Repo


@dataclass(frozen=True, kw_only=True)
class Item:
    """`name` is what a load takes; a row that is no model has an `action` instead. Its texts are not yet safe."""

    name: str
    label: str
    group: str = ""
    note: str = ""
    """A few words in the row."""
    about: str = ""
    size: int = 0
    format: str = ""
    licence: str = ""
    profile: Profile | None = None
    local: CatalogueEntry | None = None
    hub: HubName | None = None
    repo: Repo | None = None
    endpoint: Endpoint | None = None
    added_folder: Path | None = None
    action: Callable[[], None] | None = field(default=None, compare=False)
    verb: str = ""
    """What Enter does, where that is neither to load nor to download."""


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    profile: Profile = field(default_factory=Profile)
    size: int = 0
    format: str = ""
    repo: Repo | None = None
    fault: str = ""
    refusal: str = ""
    """Why a load would not download it."""
    is_pending: bool = False


def local_item(model: CatalogueEntry, group: str = "") -> Item:
    return Item(
        name=model.name,
        label=model.label,
        group=group or model.place,
        size=model.size,
        format=model.format,
        local=model,
    )
