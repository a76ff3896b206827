"""The tensors of a trained model under their plain names, whichever wrappers and file format the trainer used."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from chatui.engines.formats.safetensors import TYPE_NAMES, StoredTensor, list_tensors
from chatui.kernels.layouts import Array

Value = TypeVar("Value")

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_MODULES = re.compile(r"^((base_model|model|language_model|transformer|gpt_neox|backbone)\.)*")
_TORCH_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


class ComputedTensor(StoredTensor, frozen=True, kw_only=True):
    """A tensor that is computed when it is read, such as a merged LoRA weight or one from a pickle."""

    compute: Callable[[], Array]

    def rows(self, part: slice) -> StoredTensor:
        return replace(self, shape=(part.stop - part.start, *self.shape[1:]), compute=lambda: self.compute()[part])

    def read(self) -> Array:
        return self.compute()


def without_wrappers(named: Mapping[str, Value]) -> dict[str, Value]:
    """Drops what torch.compile, FSDP and DistributedDataParallel add to the names."""
    plain = {_WRAPPERS.sub("", name): value for name, value in named.items()}
    while plain and all(name.startswith("module.") for name in plain):
        plain = {name.removeprefix("module."): value for name, value in plain.items()}
    return plain


def inner_name(name: str) -> str:
    """The name without its outermost modules, on which files and loaded models disagree."""
    return _OUTER_MODULES.sub("", name)


def read_tensors(files: Iterable[Path]) -> dict[str, StoredTensor]:
    """The tensors of safetensors and `torch.save` files, under their stored names."""
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        tensors |= list_tensors(path) if path.suffix == ".safetensors" else _pickled(path)
    return tensors


def _pickled(path: Path) -> dict[str, StoredTensor]:
    import torch

    from chatui.engines.formats.pickle import read_pickle, weights_in

    def values(tensor: Any) -> Array:
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)  # The file may be overwritten later.
        array: Array = (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
        return array

    def described(name: str, tensor: Any) -> StoredTensor:
        kind = str(tensor.dtype).removeprefix("torch.")
        if kind not in _TORCH_TYPES:
            return StoredTensor(path, name, kind, tuple(tensor.shape), 0)
        return ComputedTensor(path, name, _TORCH_TYPES[kind], tuple(tensor.shape), 0, compute=partial(values, tensor))

    weights = weights_in(read_pickle(path), path)
    return {name: described(name, tensor) for name, tensor in weights.items() if isinstance(tensor, torch.Tensor)}
