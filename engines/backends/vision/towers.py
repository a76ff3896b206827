"""Each family's image processor and tower, and how its pictures stand in a prompt."""

import importlib
import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.core.pictures import Layout, Picture
from chatui.engines.core.units import size
from chatui.engines.hardware.cores_and_memory import available_memory
from chatui.engines.hardware.out_of_memory import is_out_of_memory
from chatui.engines.sources.model_files import ModelFiles
from chatui.kernels.layouts import Floats, widen

LOW_DETAIL_TOKENS = 256


class Tower(ABC):
    processor_class: tuple[str, str]
    """Its module and its name. Pillow's, since the others need torchvision."""

    def __init__(self, files: ModelFiles, info: EngineInfo) -> None:
        self._files, self._threads = files, info.threads
        self._device = info.device.partition("+")[0]
        self._dtype = torch.bfloat16 if info.bf16 and self._device != "cpu" else torch.float32
        try:
            self.config = transformers.AutoConfig.from_pretrained(files.folder)
            self._processor = _class_of(*self.processor_class).from_pretrained(files.folder)
        except (OSError, ValueError, TypeError) as error:
            raise ChatuiError(
                f"Cannot read how {files.name} prepares pictures. It needs a sound preprocessor_config.json beside its "
                "weights, which `chatui pull` fetches."
            ) from error

    @abstractmethod
    def layout(self, picture: Picture, is_detailed: bool) -> Layout: ...

    def encode(self, picture: Picture, is_detailed: bool) -> Floats:
        torch.set_num_threads(max(self._threads, 1))
        try:
            with torch.inference_mode():
                embeddings: Floats = self._forward(self._inputs(picture, is_detailed)).float().cpu().numpy()
                return embeddings
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise ChatuiError(
                    f"{self._device} ran out of memory for a picture. Try --picture-detail low."
                ) from error
            raise

    @abstractmethod
    def _settings(self, is_detailed: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _forward(self, inputs: Any) -> torch.Tensor: ...

    def _inputs(self, picture: Picture, is_detailed: bool) -> Any:
        try:
            return self._processor(picture.image(), return_tensors="pt", **self._settings(is_detailed))
        except ValueError as error:
            raise ChatuiError(f"This model cannot take the picture ({summary(error)}). Crop or scale it.") from error

    def _module(self, family: str, name: str, config: Any, prefix: str) -> Any:
        """With the weights whose names begin with `prefix`."""
        names = {key.removeprefix("model."): tensor for key, tensor in self._files.tensors.items()}
        stored = {key.removeprefix(prefix): tensor for key, tensor in names.items() if key.startswith(prefix)}
        needed = 4 * sum(math.prod(tensor.shape) for tensor in stored.values())
        if needed > available_memory():
            raise ChatuiError(f"The vision tower needs {size(needed)} more memory. Close other programs and try again.")
        with init_empty_weights(include_buffers=False):
            module = _class_of(f"{family}.modeling_{family}", name)(config)
        try:
            weights = {key: torch.tensor(widen(tensor.read()), dtype=self._dtype) for key, tensor in stored.items()}
            module.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise ChatuiError(
                f"The vision tower of {self._files.name} is quantized or damaged. Use the model's original files."
            ) from error
        return module.to(self._device).eval()

    def _on_device(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.to(self._device, self._dtype)


def _class_of(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"transformers.models.{module}"), name)


class Idefics3(Tower):
    """SmolVLM. In detail it sees tiles, and then the whole picture as one more."""

    processor_class = "idefics3.image_processing_pil_idefics3", "Idefics3ImageProcessorPil"

    def layout(self, picture: Picture, is_detailed: bool) -> Layout:
        inputs, vision, frame = (
            self._inputs(picture, is_detailed),
            self.config.vision_config,
            "<fake_token_around_image>",
        )
        rows, columns = int(inputs["rows"][0][0]), int(inputs["cols"][0][0])
        each = (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
        lines = [
            "".join(f"{frame}<row_{row + 1}_col_{column + 1}>{'<image>' * each}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        tiles = "".join(lines) + "\n" if lines else ""
        return Layout(f"{tiles}{frame}<global-img>{'<image>' * each}{frame}", each * (rows * columns + 1))

    def _settings(self, is_detailed: bool) -> dict[str, Any]:
        return {"do_image_splitting": is_detailed, "return_row_col_info": True}

    def _forward(self, inputs: Any) -> torch.Tensor:
        tower, connector = self._modules
        tiles = self._on_device(inputs["pixel_values"][0]).split(1)  # One at a time bounds the memory.
        return torch.cat([connector(tower(pixel_values=tile).last_hidden_state)[0] for tile in tiles])[:, None]

    @cached_property
    def _modules(self) -> tuple[Any, Any]:
        tower = self._module("idefics3", "Idefics3VisionTransformer", self.config.vision_config, "vision_model.")
        return tower, self._module("idefics3", "Idefics3Connector", self.config, "connector.")


class Qwen(Tower):
    """Qwen3-VL and Qwen3.5. Qwen3-VL's DeepStack gives the further levels."""

    processor_class = "qwen2_vl.image_processing_pil_qwen2_vl", "Qwen2VLImageProcessorPil"

    def layout(self, picture: Picture, is_detailed: bool) -> Layout:
        _, height, width = self._inputs(picture, is_detailed)["image_grid_thw"][0].tolist()
        rows, columns = height // self._processor.merge_size, width // self._processor.merge_size
        return Layout("<|image_pad|>" * rows * columns, rows * columns, (rows, columns))

    def _settings(self, is_detailed: bool) -> dict[str, Any]:
        processor = self._processor
        most = LOW_DETAIL_TOKENS * (processor.patch_size * processor.merge_size) ** 2
        limits = {key: min(processor.size[key], most) for key in ("shortest_edge", "longest_edge")}  # In pixels.
        return {} if is_detailed else {"size": limits}

    def _forward(self, inputs: Any) -> torch.Tensor:
        output = self._tower(
            self._on_device(inputs["pixel_values"]), grid_thw=inputs["image_grid_thw"].to(self._device)
        )
        return torch.stack([output.pooler_output, *(getattr(output, "deepstack_features", None) or ())], dim=1)

    @cached_property
    def _tower(self) -> Any:
        name = type(self.config).__name__.replace("Config", "VisionModel")
        return self._module(self.config.model_type, name, self.config.vision_config, "visual.")
