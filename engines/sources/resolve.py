"""From a model's name to its `ModelFiles`, with what a trainer left elsewhere: base model, code or tokenizer."""

from dataclasses import replace
from pathlib import Path

from chatui.engines.core.contract import ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.formats.prequantized import quantization_method
from chatui.engines.sources import adapters
from chatui.engines.sources.code_search import candidates_in, code_candidates, needs_code
from chatui.engines.sources.folder import has_tokenizer, has_vocabulary
from chatui.engines.sources.locate import locate
from chatui.engines.sources.model_files import GgufFiles, ModelFiles, open_files
from chatui.engines.sources.names import DownloadCheck
from chatui.engines.sources.tokenizer_files import find_tokenizer_folder
from chatui.engines.sources.training_runs import is_training_run, list_checkpoints

_OTHERS_SHOWN = 8
_BASE_SEARCH_DEPTH = 3


def resolve(name: str, options: LoadOptions, monitor: Monitor, check: DownloadCheck | None = None) -> ModelFiles:
    """Downloads the model if need be. `check` may refuse that download."""
    with_code = options.trust_remote_code or bool(options.code)
    source = locate(name, monitor, with_code=with_code, any_file=bool(options.code), check=check, or_part=True)
    if is_training_run(source.path):
        source = replace(source, path=_latest_checkpoint(source.path, monitor))
    if adapters.is_adapter(source.path):
        source = _with_base_model(source, options, monitor)
    elif options.base and (source.path.is_file() or has_vocabulary(source.path)):
        monitor.notice(f"{source.name} is not an adapter and needs no base model, so --base is not used.")
    files = open_files(source, options, _find_code(source, options, monitor))
    return _with_tokenizer(files, monitor)


def _latest_checkpoint(folder: Path, monitor: Monitor) -> Path:
    monitor.report(Progress("Listing the checkpoints"))
    latest, *others = list_checkpoints(folder)
    if latest.fault:
        raise ChatuiError(latest.fault)
    if others:
        shown = ", ".join(other.label for other in others[:_OTHERS_SHOWN])
        more = f" and {len(others) - _OTHERS_SHOWN} more" if len(others) > _OTHERS_SHOWN else ""
        monitor.notice(f"Opening {latest.label}. The folder also holds {shown}{more}.")
    return latest.path


def _with_base_model(adapter: ModelSource, options: LoadOptions, monitor: Monitor) -> ModelSource:
    adapters.adapter_files(adapter.path)  # An incomplete adapter is reported before its base is downloaded.
    subject = f"the base model of the adapter {adapter.name}"
    declared = adapters.read_settings(adapter.path).get("base_model_name_or_path")
    name = options.base or _declared_base(adapter.path, declared)
    if not name:
        raise ChatuiError(f"Cannot find {subject}. Name the model that it was trained from with --base.")
    try:
        base = locate(name, monitor, with_code=options.trust_remote_code, or_part=bool(options.base))
    except ChatuiError as error:
        raise ChatuiError(f"Cannot open {subject}. {error} Or name another with --base.") from error
    config = read_json_object(base.path / "config.json") if base.path.is_dir() else {}
    if not config or quantization_method(config):
        raise ChatuiError(
            f"An adapter is merged into unquantized weights, which {base.name} does not have. "
            "Name the original model with --base; --quant then quantizes the result."
        )
    return ModelSource(adapter.name, base.path, adapter.path)


def _declared_base(adapter: Path, declared: object) -> str:
    """A relative path starts where the trainer ran, which is usually above its output."""
    if not isinstance(declared, str) or not declared.strip():
        return ""
    name = declared.strip()
    for folder in (adapter, *adapter.parents[:_BASE_SEARCH_DEPTH]):
        if (folder / name).is_dir():
            return str(folder / name)
    return name


def _find_code(source: ModelSource, options: LoadOptions, monitor: Monitor) -> str | None:
    """The code to run the model with, or None if it needs none."""
    path = source.path
    is_bare_weights = path.is_file() and needs_code(path)
    if not (options.code or is_bare_weights or options.engine == "checkpoint"):
        if options.config:
            monitor.notice("--config is for checkpoints that run with --code, so it is not used.")
        return None
    if options.engine not in ("auto", "checkpoint"):
        raise ChatuiError(f"The {options.engine} engine does not run a checkpoint's own code. Leave out --engine.")
    if source.adapter:
        raise ChatuiError(f"{source.name} is an adapter, which does not run with its own code. Leave out --code.")
    if options.code:
        return options.code
    beside = candidates_in(path if path.is_dir() else path.parent)
    if options.trust_remote_code and len(beside) == 1:
        monitor.notice(f"Running the model code in {beside[0]}.")
        return beside[0]
    nearby = code_candidates(path)[:_OTHERS_SHOWN]
    hint = f" Found near it, and not run: {', '.join(nearby)}." if nearby else ""
    raise ChatuiError(
        f"{source.name} holds only weights, and needs the Python code that defines its model. "
        f"Name code that you trust with --code FILE[:CLASS].{hint}"
    )


def _with_tokenizer(files: ModelFiles, monitor: Monitor) -> ModelFiles:
    if asked := files.options.tokenizer:
        return replace(files, tokenizer_name=asked, tokenizer_folder=find_tokenizer_folder(asked, files.code, monitor))
    if files.code or isinstance(files, GgufFiles):  # The tokenizer is in the code, or in the file.
        return files
    is_whole_folder = files.path == files.folder and not files.adapter
    if is_whole_folder and has_tokenizer(files.folder):
        return files
    return replace(files, tokenizer_folder=_training_tokenizer(files, monitor))


def _training_tokenizer(files: ModelFiles, monitor: Monitor) -> Path:
    """The folder of the tokenizer that a trainer's output was trained with."""
    output = files.adapter or files.folder
    is_step_of_a_run = output.name.startswith("checkpoint")
    nearby = [output, output.parent] if is_step_of_a_run else [output]
    if found := next(filter(has_vocabulary, (*nearby, files.folder)), None):
        return found
    base = files.options.base or files.config.get("_name_or_path") or files.config.get("base_model_name_or_path")
    if not base:
        if has_vocabulary(output.parent):
            monitor.notice(f"{files.name} has no tokenizer, so the one in {output.parent} is used.")
            return output.parent
        raise ChatuiError(f"{output} has no tokenizer. Name one with --tokenizer, or the original model with --base.")
    try:
        folder = find_tokenizer_folder(str(base), None, monitor)
    except ChatuiError as error:
        raise ChatuiError(f"{output} has no tokenizer, and that of its base model is not at hand. {error}") from error
    if folder is None:
        raise ChatuiError(f"{output} has no tokenizer, and {base} is not a model. Name one with --tokenizer.")
    monitor.notice(f"{files.name} has no tokenizer, so that of {base} is used.")
    return folder
