"""From a checkpoint file and its code to a `Model`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from chatui.engines.backends.custom_code import module_builder
from chatui.engines.backends.custom_code.caller import Caller
from chatui.engines.backends.custom_code.config import Settings, read_settings, trained_length
from chatui.engines.backends.custom_code.engine import CheckpointEngine, probe_cache
from chatui.engines.backends.transformers.placement import Placement, choose_context, choose_placement
from chatui.engines.core.contract import Engine, EngineInfo, ModelSource
from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.core.files import damaged
from chatui.engines.core.options import DEFAULT_CONTEXT, LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.pickle import read_pickle, weights_in
from chatui.engines.formats.state_dict import without_wrappers
from chatui.engines.generation.saved_states import states_folder
from chatui.engines.model import Model
from chatui.engines.sources.folder import weight_files
from chatui.engines.sources.generation_defaults import read_defaults, read_end_ids
from chatui.engines.sources.tokenizer_choice import BYTES, has_vocabulary
from chatui.engines.sources.tokenizer_files import read_tokenizer
from chatui.engines.sources.user_code import code_files, import_code, own_classes, running, split_code
from chatui.engines.text.custom_tokenizer import OwnTokenizer
from chatui.engines.text.template import model_template, named_template
from chatui.engines.text.tokenizer import Tokenizer

ASSUMED_WINDOW = 1024


def load_checkpoint(source: ModelSource, options: LoadOptions, monitor: Monitor) -> Model:
    """Without `options.code`, the config beside the file is one that transformers wrote."""
    folder = source.path if source.path.is_dir() else source.path.parent
    engine: Engine
    if options.code:
        content, weights = _read(source.path)
        settings = read_settings(source.path, content, options.config)
        options = _with_code_and_tokenizer(folder, options, monitor)
        tokenizer = read_tokenizer(folder, options)
        engine = _open_engine(source, weights, settings, options, monitor)
        reason = "The checkpoint runs its own code."
    else:
        from chatui.engines.backends.transformers.loader import open_engine

        settings, tokenizer = Settings(), read_tokenizer(folder, options)
        engine, reason = open_engine(source, options, monitor), "The config beside the checkpoint is transformers'."
    return Model(
        name=source.name,
        engine=engine,
        engine_reason=reason,
        tokenizer=tokenizer,
        template=named_template(options.template) if options.template else model_template(folder, tokenizer, monitor),
        end_ids=read_end_ids(folder, tokenizer) | _end_ids(settings, tokenizer, options, engine.info.vocab_size),
        defaults=read_defaults(folder, monitor),
        states_folder=states_folder(options.cache_dir),
    )


def _files(path: Path) -> list[Path]:
    return weight_files(path) if path.is_dir() else [path]


def _read(path: Path) -> tuple[Mapping[str, Any], dict[str, Any]]:
    content: Mapping[str, Any] = {}
    weights: dict[str, Any] = {}
    for file in _files(path):
        try:
            content = load_file(file) if file.suffix == ".safetensors" else read_pickle(file)
        except (SafetensorError, OSError) as error:
            raise damaged(file, summary(error)) from error
        weights |= weights_in(content, file)
    return content, without_wrappers(weights)


def _with_code_and_tokenizer(folder: Path, options: LoadOptions, monitor: Monitor) -> LoadOptions:
    path, name = split_code(str(options.code))
    if not path.exists() and (folder / path).exists():
        path = folder / path
    options = replace(options, code=f"{path}:{name}" if name else str(path))
    monitor.report(Progress("Importing the model's code"))
    code = import_code(path)
    if options.tokenizer or has_vocabulary(folder):
        return options
    files = [str(file) for file in sorted(folder.glob("*tokenizer.json"))]
    classes = [
        f"{kind.__name__}()" for kind in own_classes(code) if hasattr(kind, "encode") and hasattr(kind, "decode")
    ]
    if len(found := files or classes) != 1:
        raise ChatuiError(
            f"There is no single tokenizer beside the checkpoint or in its code. Name one with --tokenizer: "
            f"{', '.join([*found, BYTES])}, a tokenizer file, a Hub id or a class."
        )
    monitor.notice(f"Using the tokenizer {found[0]}.")
    return replace(options, tokenizer=found[0])


def _open_engine(
    source: ModelSource, weights: dict[str, Any], settings: Settings, options: LoadOptions, monitor: Monitor
) -> CheckpointEngine:
    path, name = split_code(str(options.code))
    code = import_code(path)
    parameters = sum(tensor.numel() for tensor in weights.values() if isinstance(tensor, torch.Tensor))
    placement = choose_placement(options, parameters, monitor, can_spread=False)
    monitor.report(Progress("Building the model"))
    settings = module_builder.with_stored_vocabulary(settings, weights, monitor)
    maker = module_builder.model_class(code, name)
    module = module_builder.build(maker, code, settings, weights, source.name, monitor)
    trained = trained_length((getattr(module, "config", None), module, settings, module_builder.defaults_of(maker)))
    window = choose_context(options.context, trained, monitor) if trained else options.context or ASSUMED_WINDOW
    if not (trained or options.context):
        monitor.notice(f"The config gives no context length, so {window:,} tokens are assumed. Set it with --context.")
    prepare = getattr(module, "prepare_for_inference", None)
    if prepare:
        _settle(module, placement)
        with running("prepare_for_inference"), torch.no_grad():
            prepare()
    caller = Caller(module, placement.device, placement.bf16)
    settle: Callable[[], None] = (lambda: None) if prepare else partial(_settle, module, placement)
    if placement.quant == "none":
        settle()
    else:
        from chatui.engines.backends.transformers.packed_layers import Packing

        identity = (*_files(source.path), *code_files()), (name, repr(settings), bool(prepare) and placement.bf16)
        packing = Packing(
            source, options, placement, monitor, *identity, module_builder.stored_vocabulary(weights), window
        )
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
        context=max(2 * window, DEFAULT_CONTEXT) if cache_use == "none" else window,
        vocab_size=caller([[0]])[0].shape[-1],
        threads=placement.home.threads,
    )
    engine = CheckpointEngine(caller, info, cache_use, window)
    caller.forward.notice_bypassed_layers(monitor)
    if options.compile:
        caller.forward.compile(engine, monitor, steps_only=cache_use != "none")
    return engine


def _settle(module: torch.nn.Module, placement: Placement) -> None:
    """Gives the parameters memory of their own: a trainer may overwrite the file that they are mapped from."""
    for parameter in module.parameters():
        dtype = placement.dtype if parameter.ndim > 1 else torch.float32  # Under autocast, norms take float32.
        parameter.data = parameter.data.to(
            placement.device, dtype if parameter.is_floating_point() else None, copy=True
        )
    module.to(placement.device)


def _end_ids(settings: Settings, tokenizer: Tokenizer, options: LoadOptions, vocabulary: int) -> frozenset[int]:
    declared = [settings.get(key) for key in ("eos_token_id", "eos_id")]
    found = {
        token for value in declared for token in (value if isinstance(value, list) else [value]) if type(token) is int
    }
    if isinstance(tokenizer, OwnTokenizer):
        found |= tokenizer.end_ids
    if str(options.tokenizer).strip().lower() == BYTES:
        found |= set(range(256, vocabulary))  # They have no text, so a reply can only end with one.
    markers = ("<|endoftext|>", "</s>", "<eos>", "<|eos|>", "[EOS]")
    return frozenset(found or (tokenizer.controls[marker] for marker in markers if marker in tokenizer.controls))
