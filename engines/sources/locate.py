"""From the name that a user gives to a model on disk."""

from pathlib import Path

from chatui.engines.core.contract import ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import user_path
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.gguf.files import choose_gguf, is_gguf, shards, whole_ggufs
from chatui.engines.sources.folder import missing_files
from chatui.engines.sources.names import find_named

_FOLDER_MEMBERS = (".safetensors", ".json", ".bin")


def locate(name: str, monitor: Monitor | None = None, *, with_code: bool = False) -> ModelSource:
    """Find a folder, a file or a Hub id. The network is used only for a Hub model that is not wholly on disk."""
    name, monitor = name.strip(), monitor or Monitor()
    if not name:
        raise ChatuiError("No model was named. Give a folder or a Hub id such as HuggingFaceTB/SmolLM2-360M-Instruct.")
    try:
        path = user_path(name).absolute()
        if path.exists():
            return _local(path, monitor)
    except OSError as error:
        raise ChatuiError(f"Cannot open {name}: {error.strerror}. Check the path and its permissions.") from error
    return find_named(name, monitor, with_code=with_code)


def _local(path: Path, monitor: Monitor) -> ModelSource:
    # A file's own link is not followed: in the Hub cache that leads to a nameless blob.
    folder = (path.parent if path.is_file() else path).resolve()
    if is_gguf(path):
        first = shards(folder / path.name)[0]
        file = first if first.exists() else folder / path.name
        return ModelSource(str(file), file)
    if path.is_file() and path.suffix not in _FOLDER_MEMBERS:
        raise ChatuiError(f"{path} is not a model that chatui reads. Give a GGUF file, or a folder with config.json.")
    if missing := missing_files(folder):
        if best := choose_gguf(models := whole_ggufs(folder)):
            if len(models) > 1:
                monitor.notice(f"{folder} holds {len(models)} GGUF models. Using {best}; name a file to use another.")
            return ModelSource(str(folder / best), folder / best)
        raise ChatuiError(f"{folder} is not a complete model: it lacks {', '.join(missing)}. Check the path.")
    return ModelSource(str(folder), folder)
