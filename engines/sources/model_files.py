"""`ModelFiles`: a model on disk, which answers for its config, tokenizer, chat template, defaults and tensors.

Each file is read at most once. The subclass says what kind of model it is, so that nothing else looks at the path.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from chatui.engines.core.contract import ModelSource
from chatui.engines.core.files import read_json_object
from chatui.engines.core.options import LoadOptions, Sampling
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.gguf import chat_settings
from chatui.engines.formats.gguf.files import projectors_for
from chatui.engines.formats.gguf.header import Header, read_gguf
from chatui.engines.formats.gguf.ollama import OllamaSettings, read_ollama_settings
from chatui.engines.formats.lora import merge_adapter
from chatui.engines.formats.safetensors import StoredTensor
from chatui.engines.formats.state_dict import read_tensors, without_wrappers
from chatui.engines.sources import adapters
from chatui.engines.sources.folder import weight_files
from chatui.engines.sources.generation_defaults import end_token_ids, sampling_defaults
from chatui.engines.sources.tokenizer_files import folder_tokenizer, gguf_tokenizer, named_tokenizer
from chatui.engines.sources.training_runs import is_checkpoint_file
from chatui.engines.text.special_tokens import GGUF_ENDS
from chatui.engines.text.template import ChatTemplate, fallback_template, named_template, template_in_folder
from chatui.engines.text.tokenizer import Tokenizer

_GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True, kw_only=True)
class ModelFiles(ModelSource):
    """A folder as transformers saves it. `options` is what the user asked for; the other fields are what was found."""

    options: LoadOptions = field(default_factory=LoadOptions)
    code: str | None = None
    """`FILE[:CLASS]`, if the model runs with its own code."""
    tokenizer_name: str | None = None
    """Anything that `--tokenizer` takes, if the tokenizer is not the model's own."""
    tokenizer_folder: Path | None = None
    """Set if that tokenizer is a folder."""

    @property
    def folder(self) -> Path:
        """Where the config and the other small files are."""
        return self.path

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json_object(self.folder / "config.json")

    @cached_property
    def weight_files(self) -> list[Path]:
        return weight_files(self.path)

    @property
    def weight_sources(self) -> list[Path]:
        """Every file that the weights depend on, which a cache key must cover."""
        return [*self.weight_files, *(adapters.adapter_files(self.adapter) if self.adapter else ())]

    @property
    def is_safetensors(self) -> bool:
        return all(path.suffix == ".safetensors" for path in self.weight_files)

    @cached_property
    def stored_tensors(self) -> dict[str, StoredTensor]:
        """Under the names that the files give them. Reading a pickle imports torch."""
        return read_tensors(self.weight_files)

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Without a trainer's wrappers in the names. The adapter is merged into each tensor when that is read."""
        tensors = without_wrappers(self.stored_tensors)
        if self.adapter is None:
            return tensors
        return merge_adapter(tensors, adapters.read_settings(self.adapter), *adapters.adapter_files(self.adapter))

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.stored_tensors.values())

    @cached_property
    def preset(self) -> OllamaSettings:
        return OllamaSettings()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.tokenizer_folder:
            return folder_tokenizer(self.tokenizer_folder, self.options)
        if self.tokenizer_name:
            return named_tokenizer(self.tokenizer_name, self.code)
        return self._own_tokenizer()

    @property
    def has_template(self) -> bool:
        return template_in_folder(self.folder) is not None

    def chat_template(self, monitor: Monitor, family_template: str | None = None) -> ChatTemplate:
        """The one that the user named, or else `own_template`, with Ollama's system prompt and stop strings."""
        asked = self.options.template
        template = named_template(asked) if asked else self.own_template(monitor, family_template)
        spelled_stops = tuple(stop for stop in self.preset.stops if stop not in self.tokenizer.controls)
        return template.with_defaults(self.preset.system, spelled_stops)

    def own_template(self, monitor: Monitor, family_template: str | None = None) -> ChatTemplate:
        """The model's, or else a built-in one, of which the user is told."""
        if found := self._find_template():
            source, path = found
            return ChatTemplate(source, f"in {path}")
        return fallback_template(self.tokenizer, monitor, family_template)

    def generation_defaults(self, monitor: Monitor) -> Sampling:
        return sampling_defaults(self._generation_config, _GENERATION_CONFIG, monitor)

    def end_ids(self) -> frozenset[int]:
        controls = self.tokenizer.controls
        preset_ids = {controls[stop] for stop in self.preset.stops if stop in controls}
        return end_token_ids(self._generation_config, self.config, self.tokenizer) | preset_ids

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        return read_json_object(self.folder / _GENERATION_CONFIG)

    def _own_tokenizer(self) -> Tokenizer:
        return folder_tokenizer(self.folder, self.options)

    def _find_template(self) -> tuple[str, Path] | None:
        """A tokenizer from another folder brings its template along, unless the trainer's output has one."""
        for folder in (self.adapter or self.folder, self.tokenizer_folder, self.folder):
            if folder and (found := template_in_folder(folder)):
                return found
        return None


class PickleFiles(ModelFiles):
    """One file of weights, usually from `torch.save`. Its config and tokenizer lie beside it."""

    @property
    def folder(self) -> Path:
        return self.path.parent

    @cached_property
    def weight_files(self) -> list[Path]:
        return [self.path]


class GgufFiles(ModelFiles):
    """A GGUF file, or the first of its shards. The header holds all but Ollama's preset."""

    @property
    def folder(self) -> Path:
        return self.path.parent

    @cached_property
    def header(self) -> Header:
        return read_gguf(self.path)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.header.metadata

    @cached_property
    def weight_files(self) -> list[Path]:
        return list(self.header.files)

    @cached_property
    def stored_tensors(self) -> dict[str, StoredTensor]:
        """A quantized tensor is its rows of blocks, as bytes."""
        return {name: tensor.stored for name, tensor in self.header.tensors.items()}

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.header.tensors.values())

    @cached_property
    def preset(self) -> OllamaSettings:
        return read_ollama_settings(self)

    @property
    def projectors(self) -> list[Path]:
        """The mmproj files that may hold its vision tower. A repository has them above a folder of shards."""
        if self.preset.projector:
            return [self.preset.projector]
        folders = [self.folder, self.folder.parent] if len(self.weight_files) > 1 else [self.folder]
        found = [str(path) for folder in folders for path in folder.glob("*.gguf")]
        return [Path(name) for name in projectors_for(self.path.name, found)]

    @property
    def has_template(self) -> bool:
        return self._find_template() is not None

    def generation_defaults(self, monitor: Monitor) -> Sampling:
        return sampling_defaults(self._generation_config | self.preset.sampling, "settings", monitor)

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        return chat_settings.generation_settings(self.header, GGUF_ENDS)

    def _own_tokenizer(self) -> Tokenizer:
        return gguf_tokenizer(self.header, self.options)

    def _find_template(self) -> tuple[str, Path] | None:
        source = chat_settings.chat_template(self.header)
        return (source, self.path) if source else None


def open_files(source: ModelSource, options: LoadOptions | None = None, code: str | None = None) -> ModelFiles:
    """Decides the kind, and reads nothing yet. `resolve` also finds what a trainer left in other folders."""
    kind = ModelFiles
    if source.path.is_file():
        kind = PickleFiles if code or is_checkpoint_file(source.path) else GgufFiles
    return kind(source.name, source.path, source.adapter, options=options or LoadOptions(), code=code)


def files_at(path: Path, options: LoadOptions | None = None) -> ModelFiles:
    return open_files(ModelSource(str(path), path), options)
