"""The models that Ollama has downloaded. Its folder is only read."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from chatui.engines.core.contract import ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import user_path
from chatui.engines.formats.gguf.ollama import manifest_blobs

PREFIX = "ollama:"
SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")


def manifests() -> Iterator[tuple[str, Path]]:
    """Each model's name, as `ollama list` shows it, and its manifest."""
    chosen = os.environ.get("OLLAMA_MODELS")
    roots = [user_path(chosen)] if chosen else [user_path("~/.ollama/models"), SERVICE_FOLDER]
    for root in roots:
        with suppress(OSError):
            for manifest in root.glob("manifests/*/*/*/[!.]*"):
                name = "/".join(manifest.parts[-4:-1]).removeprefix("registry.ollama.ai/").removeprefix("library/")
                yield f"{name}:{manifest.name}", manifest


def weights_of(manifest: Path) -> Path | None:
    """The GGUF file, which may be missing. None for a model that is stored another way, or in Ollama's cloud."""
    return manifest_blobs(manifest).get("model")


def find_ollama_model(name: str) -> ModelSource | None:
    """For `ollama:NAME:TAG`, of which the first and the last part may be left out."""
    wanted = name.removeprefix(PREFIX).lower()
    for listed, manifest in manifests():
        if listed.lower() in (wanted, f"{wanted}:latest"):
            weights = weights_of(manifest)
            if weights is None:
                raise ChatuiError(f"Ollama's {listed} is not a GGUF file. Add Ollama as a server to use it.")
            if not weights.exists():
                raise ChatuiError(f"Ollama's {listed} is incomplete. Run `ollama pull {listed}`.")
            return ModelSource(PREFIX + listed, weights)
    if name.startswith(PREFIX):
        raise ChatuiError(f"Ollama has no model named {name.removeprefix(PREFIX)}. `chatui models` lists its models.")
    return None
