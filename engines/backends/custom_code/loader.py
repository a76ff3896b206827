"""Loads a checkpoint with the user's own model code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from chatui.engines.backends.custom_code import module_builder
from chatui.engines.backends.custom_code.caller import Caller
from chatui.engines.backends.custom_code.config import ModelArgs, read_settings, trained_length
from chatui.engines.backends.custom_code.engine import CustomCodeEngine, probe_cache
from chatui.engines.backends.transformers.placement import Placement, limit_context, place
from chatui.engines.core.contract import EngineInfo
from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.core.files import damaged
from chatui.engines.core.options import USUAL_CONTEXT, LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.pickle import read_pickle, weights_in
from chatui.engines.formats.state_dict import without_wrappers
from chatui.engines.planning.plan import Plan
from chatui.engines.sources.folder import has_vocabulary
from chatui.engines.sources.model_files import ModelFiles
from chatui.engines.sources.tokenizer_files import BYTES
from chatui.engines.sources.user_code import code_files, import_code, own_classes, running, split_code
from chatui.engines.text.custom_tokenizer import CustomTokenizer
from chatui.engines.text.special_tokens import TEXT_ENDS

ASSUMED_WINDOW = 1024


@dataclass(frozen=True)
class CodeCheckpoint:
    """A checkpoint that has been read, and whose code has been imported."""

    files: ModelFiles
    weights: dict[str, Any]
    settings: ModelArgs
    code: ModuleType
    class_name: str | None

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.weights.values() if isinstance(tensor, torch.Tensor))


def open_with_code(files: ModelFiles, options: LoadOptions, monitor: Monitor) -> CodeCheckpoint:
    """The result's `files` also name the tokenizer, which may be a class in the code."""
    content, weights = _read(files.weight_files)
    settings = read_settings(files.path, content, options.config)
    path, class_name = split_code(str(files.code))
    if not path.exists() and (files.folder / path).exists():
        path = files.folder / path
    monitor.report(Progress("Importing the model's code"))
    code = import_code(path)
    files = replace(files, code=str(path))
    if not files.tokenizer_name and not has_vocabulary(files.folder):
        files = replace(files, tokenizer_name=_find_tokenizer(files.folder, code, monitor))
    # A tokenizer in another file displaces the last import, so it is read first and the model's code imported again.
    _ = files.tokenizer
    return CodeCheckpoint(files, weights, settings, import_code(path), class_name)


def _read(paths: list[Path]) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """The last file's whole content, and the weights of all."""
    content: Mapping[str, Any] = {}
    weights: dict[str, Any] = {}
    for path in paths:
        try:
            content = load_file(path) if path.suffix == ".safetensors" else read_pickle(path)
        except (SafetensorError, OSError) as error:
            raise damaged(path, summary(error)) from error
        weights |= weights_in(content, path)
    return content, without_wrappers(weights)


def _find_tokenizer(folder: Path, code: ModuleType, monitor: Monitor) -> str:
    files = [str(file) for file in sorted(folder.glob("*tokenizer.json"))]
    classes = [
        f"{kind.__name__}()" for kind in own_classes(code) if hasattr(kind, "encode") and hasattr(kind, "decode")
    ]
    found = files or classes
    if len(found) != 1:
        raise ChatuiError(
            f"There is no single tokenizer beside the checkpoint or in its code. Name one with --tokenizer: "
            f"{', '.join([*found, BYTES])}, a tokenizer file, a Hub id or a class."
        )
    monitor.notice(f"Using the tokenizer {found[0]}.")
    return found[0]


def load_engine(checkpoint: CodeCheckpoint, plan: Plan, options: LoadOptions, monitor: Monitor) -> CustomCodeEngine:
    files, weights, code, name = checkpoint.files, checkpoint.weights, checkpoint.code, checkpoint.class_name
    placement = place(plan, checkpoint.parameters, options, monitor)
    monitor.report(Progress("Building the model"))
    settings = module_builder.with_stored_vocabulary(checkpoint.settings, weights, monitor)
    maker = module_builder.model_class(code, name)
    module = module_builder.build(maker, code, settings, weights, files.name, monitor)
    trained = trained_length((getattr(module, "config", None), module, settings, module_builder.defaults_of(maker)))
    window = _window(plan, trained, options, monitor)
    prepare = getattr(module, "prepare_for_inference", None)
    if prepare:
        _copy_to_device(module, placement)
        with running("prepare_for_inference"), torch.no_grad():
            prepare()
    caller = Caller(module, placement.device, placement.bf16)
    settle: Callable[[], None] = (lambda: None) if prepare else partial(_copy_to_device, module, placement)
    if placement.quant == "none":
        settle()
    else:
        from chatui.engines.backends.transformers.packed_layers import Packing

        sources = (*files.weight_files, *code_files())
        is_prepared_in_bf16 = bool(prepare) and placement.bf16
        key_settings = (name, repr(settings), is_prepared_in_bf16)
        vocabulary = module_builder.stored_vocabulary(weights)
        packing = Packing(files, options, placement, monitor, sources, key_settings, vocabulary, window)
        packing.apply(caller.forward, {}, settle, caller)
    cache_use = probe_cache(caller, exact=not placement.bf16 and placement.quant == "none")
    if cache_use == "none":
        cause = "its cache did not give the same logits as a plain call" if caller.cache_keyword else "it has no cache"
        monitor.notice(f"The model reads the last {window:,} tokens again for each new one: {cause}.")
        caller.cache_keyword = None
    info = EngineInfo(
        engine="checkpoint",
        device=placement.device,
        kernels=caller.forward.kernels,
        quant=placement.quant,
        bf16=placement.bf16,
        weight_bytes=caller.forward.weight_bytes,
        context=max(2 * window, USUAL_CONTEXT) if cache_use == "none" else window,
        vocab_size=caller([[0]])[0].shape[-1],
        threads=placement.compute_device.threads,
    )
    engine = CustomCodeEngine(caller, info, cache_use, window)
    caller.forward.notice_bypassed_layers(monitor)
    if options.compile:
        caller.forward.compile(engine, monitor, steps_only=cache_use != "none")
    return engine


def _window(plan: Plan, trained: int | None, options: LoadOptions, monitor: Monitor) -> int:
    """The most tokens that the module gets in one call."""
    if trained or options.context:
        return limit_context(plan.context, trained, options, monitor)
    monitor.notice(
        f"The config gives no context length, so {ASSUMED_WINDOW:,} tokens are assumed. Set it with --context."
    )
    return ASSUMED_WINDOW


def _copy_to_device(module: torch.nn.Module, placement: Placement) -> None:
    """Always copies, since a trainer may overwrite the file that the parameters are mapped from."""
    for parameter in module.parameters():
        dtype = placement.dtype if parameter.ndim > 1 else torch.float32  # Under autocast, norms take float32.
        parameter.data = parameter.data.to(
            placement.device, dtype if parameter.is_floating_point() else None, copy=True
        )
    module.to(placement.device)


def end_ids(checkpoint: CodeCheckpoint, vocabulary: int) -> frozenset[int]:
    """The end tokens that the checkpoint's settings and its tokenizer declare, or else the usual ones."""
    tokenizer = checkpoint.files.tokenizer
    found: set[int] = set()
    for key in ("eos_token_id", "eos_id"):
        declared = checkpoint.settings.get(key)
        found |= {token for token in (declared if isinstance(declared, list) else [declared]) if type(token) is int}
    if isinstance(tokenizer, CustomTokenizer):
        found |= tokenizer.end_ids
    if str(checkpoint.files.tokenizer_name).strip().lower() == BYTES:
        found |= set(range(256, vocabulary))  # They have no text, so a reply can only end with one.
    return frozenset(found or (tokenizer.controls[marker] for marker in TEXT_ENDS if marker in tokenizer.controls))
