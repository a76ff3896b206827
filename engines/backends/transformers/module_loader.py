"""Loads a module and its weights with transformers."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor
from tqdm import tqdm

from chatui.engines.backends.transformers.placement import Placement
from chatui.engines.backends.transformers.state_dict import refuse_mismatches, without_outer_prefix
from chatui.engines.core.errors import Cancelled, ChatuiError, summary
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.safetensors import StoredTensor
from chatui.engines.formats.state_dict import inner_name
from chatui.kernels.layouts import widen
from chatui.kernels.reference.matrices import to_tensor

STAGE = "Loading weights"


@dataclass
class ModuleLoader:
    name: str
    folder: Path
    auto_class: Any
    placement: Placement
    trust_remote_code: bool
    monitor: Monitor
    readers: dict[int, Callable[[], Tensor]] = field(default_factory=dict)
    """Loads each parameter that is only a placeholder, by its `id`."""

    def from_folder(self) -> Any:
        with self._reporting():
            return self._load(self.auto_class, self.folder, self._config(), self._device_map())

    def from_tensors(self, tensors: dict[str, StoredTensor]) -> Any:
        """For weights that are not in the folder as transformers expects them, or that are to be packed."""
        with self._reporting():
            config = self._config()
            with init_empty_weights():
                skeleton = self.auto_class.from_config(config, trust_remote_code=self.trust_remote_code)
            expected = skeleton.state_dict().keys()
            tensors = dict(without_outer_prefix(tensors, expected))
            by_inner_name = {inner_name(name): name for name in tensors}
            stored = {name: found for name in expected if (found := by_inner_name.get(inner_name(name)))}
            packable = self._packable(skeleton) & stored.keys()
            self._match_config_to_embedding(skeleton, tensors, stored)
            state: dict[str, Any] = {name: _LazySlice(tensor) for name, tensor in tensors.items()}
            # A matrix that will be packed is one broadcast NaN, which takes no memory and cannot pass for a weight.
            placeholders = {name: tensors[stored[name]] for name in packable if stored[name] in tensors}
            for name, tensor in placeholders.items():
                state[stored[name]] = torch.full((), torch.nan, dtype=self.placement.dtype).expand(tensor.shape)
            device_map = self._device_map() if self.placement.quant == "none" else "cpu"
            module = self._load(type(skeleton), None, skeleton.config, device_map, state_dict=state)
        self.readers = {id(module.get_parameter(name)): partial(_read, tensor) for name, tensor in placeholders.items()}
        return module

    def settle(self, module: Any) -> None:
        """Loads the placeholders that are still in use, such as an embedding that is tied to a packed head."""
        for parameter in module.parameters():
            if id(parameter) in self.readers:
                parameter.data = self.readers[id(parameter)]().to(parameter.dtype)
        module.to(self.placement.device)

    def _packable(self, skeleton: Any) -> set[str]:
        if self.placement.quant == "none":
            return set()
        from chatui.engines.backends.transformers.packed_layers import packable_layers

        return {f"{name}.weight" for name in packable_layers(skeleton, skeleton.config.get_text_config().vocab_size)}

    def _match_config_to_embedding(
        self, skeleton: Any, tensors: dict[str, StoredTensor], stored: Mapping[str, str]
    ) -> None:
        """Training can add tokens, and untie the head, without a change to the config."""
        names = {layer: f"{name}.weight" for name, layer in skeleton.named_modules()}
        embedding, head = (
            stored.get(names.get(layer, ""))
            for layer in (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
        )
        text = skeleton.config.get_text_config()
        if embedding and (rows := tensors[embedding].shape[0]) != len(skeleton.get_input_embeddings().weight):
            self.monitor.notice(
                f"The config says {text.vocab_size} tokens, but the embedding has {rows}, which is used."
            )
            text.vocab_size = rows
        if embedding and head and getattr(skeleton.config, "tie_word_embeddings", False):
            if np.array_equal(widen(tensors[embedding].read()), widen(tensors[head].read())):
                del tensors[head]
            else:
                skeleton.config.tie_word_embeddings = text.tie_word_embeddings = False

    def _config(self) -> Any:
        config = transformers.AutoConfig.from_pretrained(
            self.folder, local_files_only=True, trust_remote_code=self.trust_remote_code
        )
        config._attn_implementation = None  # SDPA wherever the model has it, whatever kernel it was trained with.
        return config

    def _device_map(self) -> str:
        return "auto" if self.placement.spreads else self.placement.device

    def _load(self, kind: Any, folder: Path | None, config: Any, device_map: str, **arguments: Any) -> Any:
        module, report = kind.from_pretrained(
            folder,
            config=config,
            dtype=self.placement.dtype,
            device_map=device_map,
            local_files_only=True,
            trust_remote_code=self.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **arguments,
        )
        # transformers fills these with random numbers, and the model would talk nonsense.
        wrong_shapes = {name: (stored, wanted) for name, stored, wanted in report["mismatched_keys"]}
        refuse_mismatches(self.name, report["missing_keys"], wrong_shapes)
        return module.eval().requires_grad_(False)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Turn transformers' progress bars into reports, which are also the points at which a load can be cancelled."""

        def reporting(items: Iterable[object], total: int | None) -> Iterator[object]:
            for done, item in enumerate(items):
                self.monitor.report(Progress(STAGE, done, total))
                yield item

        def make_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if args:
                args = (reporting(args[0], len(args[0]) if hasattr(args[0], "__len__") else None), *args[1:])
            return factory(*args, **{**kwargs, "disable": True})

        tqdm.set_lock(threading.RLock())  # The default lock starts a process, which fails under redirected streams.
        previous = transformers.logging.set_tqdm_hook(make_bar)
        try:
            yield
        except (Cancelled, ChatuiError, MemoryError):
            raise
        except Exception as error:
            raise ChatuiError(
                f"transformers cannot load {self.name}: {summary(error)}. "
                "Check that it is a text-generation model and that its files are whole."
            ) from error
        finally:
            transformers.logging.set_tqdm_hook(previous)


@dataclass(frozen=True)
class _LazySlice:
    """Like a slice of a safetensors file, which transformers reads only when its turn comes."""

    tensor: StoredTensor

    def __getitem__(self, index: Any) -> Tensor:
        return _read(self.tensor)[index]


def _read(tensor: StoredTensor) -> Tensor:
    return to_tensor(tensor.read())
