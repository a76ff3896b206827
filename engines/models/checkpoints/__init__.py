"""Opening a model's files for the native engine. Only their headers are read until a tensor is asked for."""

from chatui.engines.models.checkpoints.checkpoint import Checkpoint
from chatui.engines.models.checkpoints.folder import open_folder
from chatui.engines.sources.model_files import GgufFiles, ModelFiles

__all__ = ["Checkpoint", "family_template", "open_checkpoint"]


def open_checkpoint(files: ModelFiles) -> Checkpoint:
    """Raises `Unsupported` with all that the native engine lacks, or `ChatuiError` for damage."""
    if not isinstance(files, GgufFiles):
        return open_folder(files)
    from chatui.engines.models.checkpoints.gguf_file import gguf_checkpoint  # A folder's load does not pay for it.

    return gguf_checkpoint(files.header)


def family_template(files: ModelFiles) -> str | None:
    """The fallback template. A folder without a template is a base model, but GGUF files often just lack it."""
    if not isinstance(files, GgufFiles):
        return None
    from chatui.engines.models.checkpoints.gguf_config import gguf_family

    family = gguf_family(files.header)
    return family.template if family else None
