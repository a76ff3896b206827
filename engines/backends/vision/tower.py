"""What all vision towers share: their config and weights, from safetensors or an mmproj file, and their errors."""

import importlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from chatui.engines.backends.vision.detection import TowerSource
from chatui.engines.backends.vision.mmproj import translate
from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.core.pictures import Layout, Picture
from chatui.engines.core.units import size
from chatui.engines.formats.safetensors import StoredTensor
from chatui.engines.hardware.cores_and_memory import available_memory
from chatui.engines.hardware.out_of_memory import is_out_of_memory
from chatui.kernels.layouts import Floats, widen


class Tower(ABC):
    processor_class: tuple[str, str]
    """Its module and its name. Pillow's, since the others need torchvision."""

    def __init__(self, source: TowerSource, info: EngineInfo) -> None:
        files, processor_class = source.files, _class_of(*self.processor_class)
        self._name, self._token, self._threads = files.name, source.format.token, info.threads
        self._device = info.device.partition("+")[0]
        self._dtype = torch.bfloat16 if info.bf16 and self._device != "cpu" else torch.float32
        self._readers: dict[str, Callable[[], Floats]]
        if source.mmproj:
            self.config, settings, self._readers = translate(source.family, source.mmproj)
            self._processor = processor_class(**settings)
            return
        self._readers = {name.removeprefix("model."): partial(_read, tensor) for name, tensor in files.tensors.items()}
        try:
            self.config = transformers.AutoConfig.from_pretrained(files.folder)
            self._processor = processor_class.from_pretrained(files.folder)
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

    def _module(self, family: str, name: str, prefix: str, *configs: Any) -> Any:
        """With the weights whose names begin with the pattern `prefix`."""
        readers = {key[found.end() :]: read for key, read in self._readers.items() if (found := re.match(prefix, key))}
        with init_empty_weights(include_buffers=False):
            module = _class_of(f"{family}.modeling_{family}", name)(*configs)
        shapes = {key: tensor.shape for key, tensor in module.state_dict().items()}
        needed = self._dtype.itemsize * sum(map(math.prod, shapes.values()))
        if needed > available_memory():
            raise ChatuiError(f"The vision tower needs {size(needed)} more memory. Close other programs and try again.")
        try:
            weights = {key: torch.tensor(readers[key]().reshape(shapes[key]), dtype=self._dtype) for key in shapes}
        except (KeyError, ValueError) as error:
            raise ChatuiError(
                f"The vision tower of {self._name} is quantized or damaged. Use the model's original files."
            ) from error
        module.load_state_dict(weights, assign=True)
        return module.to(self._device).eval()

    def _on_device(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.to(self._device, self._dtype)


def _class_of(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"transformers.models.{module}"), name)


def _read(tensor: StoredTensor) -> Floats:
    if tensor.dtype not in ("F32", "F16", "BF16"):
        raise ValueError(f"{tensor.name} holds {tensor.dtype}")
    return widen(tensor.read())
