"""Vision towers, which are transformers' own. Only a chat with a picture imports that."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from chatui.engines.backends.vision.detection import TowerSource, find_tower
from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.pictures import Layout, Picture
from chatui.kernels.layouts import Floats

if TYPE_CHECKING:
    from chatui.engines.backends.vision.tower import Tower

__all__ = ["LazyVision", "find_tower"]

_LAYOUTS_KEPT, _ENCODINGS_KEPT = 64, 8


class LazyVision:
    def __init__(self, source: TowerSource, info: EngineInfo) -> None:
        self._source, self._info, self.format = source, info, source.format
        self._layouts: Callable[[Picture, bool], Layout] = lru_cache(_LAYOUTS_KEPT)(self._layout)
        self._encodings: Callable[[Picture, bool], Floats] = lru_cache(_ENCODINGS_KEPT)(self._encode)

    def layout(self, picture: Picture, detail: str) -> Layout:
        return self._layouts(picture, self._is_detailed(detail))

    def encode(self, picture: Picture, detail: str) -> Floats:
        return self._encodings(picture, self._is_detailed(detail))

    def close(self) -> None:
        vars(self).pop("_tower", None)

    def _is_detailed(self, detail: str) -> bool:
        return self._info.device != "cpu" if detail == "auto" else detail == "high"

    def _layout(self, picture: Picture, is_detailed: bool) -> Layout:
        return self._tower.layout(picture, is_detailed)

    def _encode(self, picture: Picture, is_detailed: bool) -> Floats:
        return self._tower.encode(picture, is_detailed)

    @cached_property
    def _tower(self) -> "Tower":
        from chatui.engines.backends.vision.families import TOWERS

        return TOWERS[self._source.family](self._source, self._info)
