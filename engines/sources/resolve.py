"""From a name to the weights that it means, with what a trainer left elsewhere: tokenizer, base model or code."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from chatui.engines.core.contract import ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.paths import user_path
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.sources import adapters
from chatui.engines.sources.code_search import candidates_in, code_candidates, describes_itself
from chatui.engines.sources.folder import has_tokenizer
from chatui.engines.sources.hub.cache import snapshots
from chatui.engines.sources.locate import locate
from chatui.engines.sources.tokenizer_choice import has_vocabulary, tokenizer_folder
from chatui.engines.sources.training_runs import holds_series, is_checkpoint_file, list_series

_OTHERS_SHOWN = 8


def resolve(name: str, options: LoadOptions, monitor: Monitor) -> tuple[ModelSource, LoadOptions]:
    """The options come back with `code` set if the checkpoint engine is to run, and with what was found elsewhere."""
    source = _find(name, options, monitor)
    if holds_series(source.path):
        source = replace(source, path=_latest(source.path, monitor))
    if adapters.is_adapter(source.path):
        source = _on_its_base(source, options, monitor)
    elif options.base and (not source.path.is_dir() or has_vocabulary(source.path)):
        monitor.notice(f"{source.name} is not an adapter and needs no base model, so --base is not used.")
    options = replace(options, code=_code_for(source, options, monitor))
    return source, _with_tokenizer(source, options, monitor)


def _find(name: str, options: LoadOptions, monitor: Monitor) -> ModelSource:
    with suppress(OSError, ValueError):  # `locate` explains a name that is no usable path.
        path = user_path(name).absolute()
        if name.strip() and path.exists():
            if path.name in (adapters.SETTINGS_FILE, *adapters.WEIGHT_FILES):
                path = path.parent
            if _is_from_training(path) or (options.code and path.is_file()):
                path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
                return ModelSource(str(path), path)
        elif cached := next(filter(_is_whole_download, snapshots(name.strip())), None):
            return ModelSource(name.strip(), cached)
    return locate(name, monitor, with_code=options.trust_remote_code or bool(options.code))


def _is_from_training(path: Path) -> bool:
    return holds_series(path) or adapters.is_adapter(path) if path.is_dir() else is_checkpoint_file(path)


def _is_whole_download(snapshot: Path) -> bool:
    has_weights = any((snapshot / name).exists() for name in adapters.WEIGHT_FILES)
    return holds_series(snapshot) or (adapters.is_adapter(snapshot) and has_weights)


def _latest(folder: Path, monitor: Monitor) -> Path:
    monitor.report(Progress("Listing the checkpoints"))
    series = list_series(folder)
    if series[0].fault:
        raise ChatuiError(series[0].fault)
    if len(series) > 1:
        latest, *others = (saved.path.name + f" ({saved.summary})" * bool(saved.summary) for saved in series)
        more = f" and {len(others) - _OTHERS_SHOWN} more" if len(others) > _OTHERS_SHOWN else ""
        monitor.notice(f"Opening {latest}. The folder also holds {', '.join(others[:_OTHERS_SHOWN])}{more}.")
    return series[0].path


def _on_its_base(adapter: ModelSource, options: LoadOptions, monitor: Monitor) -> ModelSource:
    adapters.adapter_files(adapter.path)
    declared = adapters.read_settings(adapter.path).get("base_model_name_or_path")
    base = _base(adapter.path, declared, options, monitor, f"the base model of the adapter {adapter.name}")
    config = read_json_object(base.path / "config.json") if base.path.is_dir() else {}
    if not config or config.get("quantization_config") or config.get("quantization"):
        raise ChatuiError(
            f"An adapter is merged into unquantized weights, which {base.name} does not have. "
            "Name the original model with --base; --quant then quantizes the result."
        )
    return ModelSource(adapter.name, base.path, adapter.path)


def _base(folder: Path, declared: object, options: LoadOptions, monitor: Monitor, purpose: str) -> ModelSource:
    name = options.base or (declared.strip() if isinstance(declared, str) else "")
    if not name:
        raise ChatuiError(f"Cannot find {purpose}. Name the model that it was trained from with --base.")
    if not options.base:  # A relative path started where the trainer ran, which is usually above its output.
        name = next((str(place / name) for place in (folder, *folder.parents[:3]) if (place / name).is_dir()), name)
    try:
        return locate(name, monitor, with_code=options.trust_remote_code)
    except ChatuiError as error:
        raise ChatuiError(f"Cannot open {purpose}. {error} Or name another with --base.") from error


def _code_for(source: ModelSource, options: LoadOptions, monitor: Monitor) -> str | None:
    path = source.path
    is_bare = is_checkpoint_file(path) and path.is_file() and not describes_itself(path.parent)
    if not (options.code or is_bare or options.engine == "checkpoint"):
        if options.config:
            monitor.notice("--config is for checkpoints that run with --code, so it is not used.")
        return None
    if options.engine not in ("auto", "checkpoint"):
        raise ChatuiError(f"The {options.engine} engine does not run a checkpoint's own code. Leave out --engine.")
    if source.adapter:
        raise ChatuiError(f"{source.name} is an adapter, which does not run with its own code. Leave out --code.")
    if options.code:
        return options.code
    own = candidates_in(path if path.is_dir() else path.parent)
    if options.trust_remote_code and len(own) == 1:
        monitor.notice(f"Running the model code in {own[0]}.")
        return own[0]
    found = code_candidates(path)[:_OTHERS_SHOWN]
    hint = f" Found near it, and not run: {', '.join(found)}." if found else ""
    raise ChatuiError(
        f"{source.name} holds only weights, and needs the Python code that defines its model. "
        f"Name code that you trust with --code FILE[:CLASS].{hint}"
    )


def _with_tokenizer(source: ModelSource, options: LoadOptions, monitor: Monitor) -> LoadOptions:
    """A tokenizer from another folder brings its chat template along, unless the model has its own."""
    home = source.adapter or (source.path if source.path.is_dir() else source.path.parent)
    is_gguf = source.path.is_file() and not is_checkpoint_file(source.path)
    folder = tokenizer_folder(options, monitor) if options.tokenizer else None
    if not (options.tokenizer or options.code or is_gguf or (home == source.path and has_tokenizer(home))):
        folder = _trained_with(source, home, options, monitor)
    if folder:
        options = replace(options, tokenizer=str(folder))
    if options.template or is_gguf:
        return options
    places = [home, *[folder] * bool(folder)]
    owner = next((file for place in places if place and (file := _template_file(place))), None)
    return replace(options, template=str(owner)) if owner and owner.parent != source.path else options


def _trained_with(source: ModelSource, home: Path, options: LoadOptions, monitor: Monitor) -> Path:
    is_step = home.name.startswith("checkpoint")
    if found := next(filter(has_vocabulary, (home, *[home.parent] * is_step, source.path)), None):
        return found
    config = read_json_object((source.path if source.adapter else home) / "config.json")
    declared = config.get("_name_or_path") or config.get("base_model_name_or_path")
    if not (options.base or declared):
        if has_vocabulary(home.parent):
            monitor.notice(f"{source.name} has no tokenizer, so the one in {home.parent} is used.")
            return home.parent
        raise ChatuiError(f"{home} has no tokenizer. Name one with --tokenizer, or the original model with --base.")
    name = str(options.base or declared)
    try:
        folder = tokenizer_folder(replace(options, tokenizer=name), monitor)
    except ChatuiError as error:
        raise ChatuiError(f"{home} has no tokenizer, and that of its base model is not at hand. {error}") from error
    if folder is None:
        raise ChatuiError(f"{home} has no tokenizer, and {name} is not a model. Name one with --tokenizer.")
    monitor.notice(f"{source.name} has no tokenizer, so that of {name} is used.")
    return folder


def _template_file(folder: Path) -> Path | None:
    if (jinja := folder / "chat_template.jinja").exists():
        return jinja
    files = (folder / "tokenizer_config.json", folder / "chat_template.json")
    return next((file for file in files if read_json_object(file).get("chat_template")), None)
