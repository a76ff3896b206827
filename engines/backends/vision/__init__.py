"""Vision towers, which are transformers' own. Only a chat with a picture imports that."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.pictures import Layout, Picture
from chatui.engines.sources.model_files import ModelFiles
from chatui.kernels.layouts import Floats

if TYPE_CHECKING:
    from chatui.engines.backends.vision.towers import Tower

# By `model_type`: the placeholder, a part of the tower's tensor names, and the default of `mrope_section`.
_KINDS = {
    "idefics3": ("<image>", "vision_model.", ()),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), ("<|image_pad|>", "visual.", (24, 20, 20))),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), ("<|image_pad|>", "visual.", (11, 11, 10))),
}
_LAYOUTS_KEPT, _ENCODINGS_KEPT = 64, 8


class LazyVision:
    def __init__(self, files: ModelFiles, info: EngineInfo) -> None:
        self._files, self._info = files, info
        self.placeholder, _, default = _KINDS[files.config["model_type"]]
        text = files.config.get("text_config", {})
        rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
        self.mrope_section: tuple[int, ...] = tuple(rope.get("mrope_section", default))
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
        from chatui.engines.backends.vision.towers import Idefics3, Qwen

        return (Qwen if self.mrope_section else Idefics3)(self._files, self._info)


def vision_of(files: ModelFiles, info: EngineInfo) -> LazyVision | None:
    kind = _KINDS.get(str(files.config.get("model_type"))) if info.engine == "native" and files.path.is_dir() else None
    return LazyVision(files, info) if kind and any(kind[1] in name for name in files.stored_tensors) else None
