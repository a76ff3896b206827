"""From the name that a user gives to a place on disk. This is the one place that decides what kind of name it is."""

from pathlib import Path

from chatui.engines.core.contract import ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import user_path
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.gguf.files import choose_gguf, is_gguf, shards, whole_ggufs
from chatui.engines.sources import adapters
from chatui.engines.sources.folder import missing_files
from chatui.engines.sources.names import DownloadCheck, PartOfAName, find_named
from chatui.engines.sources.training_runs import is_checkpoint_file, is_training_run

# Naming one of these files means its folder.
_FOLDER_MEMBERS = (".safetensors", ".json", ".bin")


def locate(
    name: str,
    monitor: Monitor | None = None,
    *,
    with_code: bool = False,
    any_file: bool = False,
    check: DownloadCheck | None = None,
    or_part: bool = False,
) -> ModelSource:
    """Find a folder, a file, an Ollama model or a Hub model. Only a Hub model that is not cached needs the network.

    With `any_file`, a file of any type counts as weights, as it does for a model that has its own code.
    With `or_part`, a part of a local model's name is enough, if nothing has that exact name.
    """
    name, monitor = name.strip(), monitor or Monitor()
    if not name:
        raise ChatuiError("No model was named. Give a folder or a Hub id such as HuggingFaceTB/SmolLM2-360M-Instruct.")
    try:
        path = user_path(name).absolute()
        if path.exists():
            found = _in_file(path, any_file, monitor) if path.is_file() else _in_folder(path.resolve(), monitor)
            return ModelSource(str(found), found)
    except OSError as error:
        raise ChatuiError(f"Cannot open {name}: {error.strerror}. Check the path and its permissions.") from error
    try:
        return find_named(name, monitor, with_code=with_code, check=check, or_part=or_part)
    except PartOfAName as found:
        whole = str(found)
    monitor.notice(f"Using {whole}, the model here with {name} in its name.")
    return locate(whole, monitor, with_code=with_code, any_file=any_file, check=check)


def _in_file(path: Path, any_file: bool, monitor: Monitor) -> Path:
    # A link to the file itself is not followed: in the Hub cache it leads to a nameless blob.
    path = path.parent.resolve() / path.name
    if path.name in (adapters.SETTINGS_FILE, *adapters.WEIGHT_FILES):
        return _in_folder(path.parent, monitor)
    if any_file or is_checkpoint_file(path):
        return path
    if is_gguf(path):
        first = shards(path)[0]
        return first if first.exists() else path
    if path.suffix not in _FOLDER_MEMBERS:
        raise ChatuiError(f"{path} is not a model that chatui reads. Give a GGUF file, or a folder with config.json.")
    return _model_folder(path.parent, monitor)


def _in_folder(folder: Path, monitor: Monitor) -> Path:
    if is_training_run(folder) or adapters.is_adapter(folder):
        return folder
    return _model_folder(folder, monitor)


def _model_folder(folder: Path, monitor: Monitor) -> Path:
    """The folder if it is a whole model, or else the best GGUF file in it."""
    missing = missing_files(folder)
    if not missing:
        return folder
    models = whole_ggufs(folder)
    best = choose_gguf(models)
    if best is None:
        raise ChatuiError(f"{folder} is not a complete model: it lacks {', '.join(missing)}. Check the path.")
    if len(models) > 1:
        monitor.notice(f"{folder} holds {len(models)} GGUF models. Using {best}; name a file to use another.")
    return folder / best
