"""The models that Ollama has downloaded. Its folder is only read."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import damaged, read_json_object
from chatui.engines.core.paths import user_path

PREFIX = "ollama:"
SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_WEIGHTS = "application/vnd.ollama.image.model"


def manifests() -> Iterator[tuple[str, Path]]:
    """Each model's name, as `ollama list` shows it, and its manifest."""
    chosen = os.environ.get("OLLAMA_MODELS")
    for root in [user_path(chosen)] if chosen else [user_path("~/.ollama/models"), SERVICE_FOLDER]:
        with suppress(OSError):
            for manifest in root.glob("manifests/*/*/*/[!.]*"):
                name = "/".join(manifest.parts[-4:-1]).removeprefix("registry.ollama.ai/").removeprefix("library/")
                yield f"{name}:{manifest.name}", manifest


def weights_of(manifest: Path) -> Path | None:
    """The GGUF file, which may be missing. `None` for a model that is stored another way, or in Ollama's cloud."""
    layers = read_json_object(manifest).get("layers") or []
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise damaged(manifest, "its layers are not a list of objects")
    for layer in layers:
        if layer.get("mediaType") == _WEIGHTS:
            if (digest := _DIGEST.fullmatch(str(layer.get("digest")))) is None:
                raise damaged(manifest, "its model has no digest")
            return manifest.parents[4] / "blobs" / f"sha256-{digest[1]}"
    return None


def find_ollama_model(name: str) -> tuple[str, Path] | None:
    """The full name and the file of `ollama:NAME:TAG`, of which the first and last part may be left out."""
    wanted = name.removeprefix(PREFIX).lower()
    for listed, manifest in manifests():
        if listed.lower() in (wanted, f"{wanted}:latest"):
            if (weights := weights_of(manifest)) is None:
                raise ChatuiError(f"Ollama's {listed} is not a GGUF file. Add Ollama as a server to use it.")
            if not weights.exists():
                raise ChatuiError(f"Ollama's {listed} is incomplete. Run `ollama pull {listed}`.")
            return PREFIX + listed, weights
    if name.startswith(PREFIX):
        raise ChatuiError(f"Ollama has no model named {name.removeprefix(PREFIX)}. `chatui models` lists its models.")
    return None
