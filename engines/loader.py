"""From a model's name to a `Model`: find it, read its tokenizer and template, and pick its engine."""

import os
from dataclasses import replace
from typing import cast

from chatui.engines.backends.native import loader as native
from chatui.engines.backends.remote.loader import is_remote, open_remote
from chatui.engines.core.contract import Engine, ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions, expect, plain
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.gguf.header import read_gguf
from chatui.engines.formats.gguf.ollama import read_preset
from chatui.engines.formats.gguf.vocabulary import split_notice
from chatui.engines.generation.saved_states import states_folder
from chatui.engines.model import Model
from chatui.engines.planning.guard import check_before_download, check_before_load
from chatui.engines.sources.generation_defaults import read_defaults, read_end_ids
from chatui.engines.sources.resolve import resolve
from chatui.engines.sources.tokenizer_files import read_tokenizer
from chatui.engines.sources.training_runs import is_checkpoint_file
from chatui.engines.text.template import model_template, named_template


def load(name: str | os.PathLike[str], options: LoadOptions | None = None, monitor: Monitor | None = None) -> Model:
    """Load a path, a Hub id or URL#MODEL. Raises `ChatuiError`, or `Cancelled` if the monitor is cancelled."""
    options, monitor = options or LoadOptions(), monitor or Monitor()
    name = cast(str, plain(name))
    expect("A model's name", name, str, "text or a path")
    expect("options", options, LoadOptions, "a LoadOptions")
    if is_remote(name, options):
        return open_remote(name, options, monitor)
    # Whatever is quick to get wrong comes before the download and the weights.
    if options.template:
        named_template(options.template)
    check_before_download(name, options, monitor)
    source, options = resolve(name, options, monitor)
    if options.code or (source.path.is_file() and is_checkpoint_file(source.path)):
        from chatui.engines.backends.custom_code.loader import load_checkpoint

        return load_checkpoint(source, options, monitor)
    if source.path.is_file():
        _check_gguf(source, options, monitor)
    check_before_load(source, options)
    preset = read_preset(source)
    monitor.report(Progress("Reading the tokenizer"))
    tokenizer = read_tokenizer(source.path, options)
    template = named_template(options.template) if options.template else model_template(source.path, tokenizer, monitor)
    defaults, end_ids = read_defaults(source.path, monitor, preset.sampling), read_end_ids(source.path, tokenizer)
    end_ids |= {tokenizer.controls[stop] for stop in preset.stops if stop in tokenizer.controls}
    template.system = preset.system
    template.stops = tuple(stop for stop in preset.stops if stop not in tokenizer.controls)
    engine, reason = _open_engine(source, replace(options, context=options.context or preset.context), monitor)
    return Model(
        name=source.name,
        engine=engine,
        engine_reason=reason,
        tokenizer=tokenizer,
        template=template,
        end_ids=end_ids,
        defaults=defaults,
        states_folder=states_folder(options.cache_dir),
    )


def _check_gguf(source: ModelSource, options: LoadOptions, monitor: Monitor) -> None:
    if options.engine == "transformers":
        raise ChatuiError("GGUF files run only on the native engine. Use --engine native, or the model's safetensors.")
    if obstacles := native.obstacles(source):
        raise ChatuiError(
            f"The native engine cannot run {source.name}: {'; '.join(obstacles)}. "
            "Use the model's safetensors, which the transformers engine runs, or serve this file with llama-server."
        )
    if notice := split_notice(read_gguf(source.path)):
        monitor.notice(notice)


def _open_engine(source: ModelSource, options: LoadOptions, monitor: Monitor) -> tuple[Engine, str]:
    reason = "The transformers engine was asked for."
    if options.engine != "transformers":
        obstacles = native.obstacles(source)
        if not obstacles:
            return native.open_engine(source, options, monitor), "The native engine supports this model."
        reason = f"The native engine cannot run this model: {'; '.join(text.rstrip('.') for text in obstacles)}."
        if options.engine == "native":
            raise ChatuiError(f"{reason} Use --engine transformers.")
        monitor.notice(f"{reason} Using the transformers engine.")
    monitor.report(Progress("Starting transformers"))
    from chatui.engines.backends.transformers import loader as hosted

    return hosted.open_engine(source, options, monitor), reason
