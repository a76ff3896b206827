"""Opening the files of a model for the native engine. Only their headers are read until a tensor is asked for."""

from pathlib import Path

from chatui.engines.models.checkpoints.checkpoint import Checkpoint
from chatui.engines.models.checkpoints.folder import open_folder
from chatui.engines.models.checkpoints.gguf_file import open_gguf

__all__ = ["Checkpoint", "open_checkpoint"]


def open_checkpoint(path: Path, adapter: Path | None = None) -> Checkpoint:
    """From a folder or a GGUF file. Raises `Unsupported` with every obstacle, or `ChatuiError` for damage."""
    return open_gguf(path) if path.is_file() else open_folder(path, adapter)
