"""Ollama's manifests, and the system prompt and parameters that they attach to a GGUF file."""

import re
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from chatui.engines.core.contract import ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import damaged, read_json_object, read_text

_KINDS = ("model", "projector", "adapter", "params", "system")
_MEDIA_TYPES = {f"application/vnd.ollama.image.{kind}": kind for kind in _KINDS}
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_SAMPLING = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty")}
_SAMPLING |= {"repeat_penalty": "repetition_penalty", "num_predict": "max_new_tokens"}


class OllamaSettings(Struct, frozen=True):
    system: str = ""
    sampling: dict[str, Any] = field(default_factory=dict)
    """By the names of generation_config.json."""
    stops: tuple[str, ...] = ()
    context: int | None = None
    projector: Path | None = None


def read_ollama_settings(source: ModelSource) -> OllamaSettings:
    """Empty unless the source is one of Ollama's blobs, and it is clear which of its models is meant."""
    blobs = _blobs_of_model(source)
    if "adapter" in blobs:
        raise ChatuiError(f"Ollama's {source.name} has an adapter, which chatui does not apply. Choose its base model.")
    values = read_json_object(blobs["params"]) if "params" in blobs else {}
    stops, context = values.get("stop"), values.get("num_ctx")
    if not isinstance(stops, list):
        stops = [stops]
    return OllamaSettings(
        system=read_text(blobs["system"]).strip() if "system" in blobs else "",
        sampling={name: values[key] for key, name in _SAMPLING.items() if key in values},
        stops=tuple(stop for stop in stops if stop and isinstance(stop, str)),
        context=context if type(context) is int and context >= 16 else None,
        projector=blobs.get("projector"),
    )


def manifest_blobs(manifest: Path) -> dict[str, Path]:
    """The files that a manifest names, which may be missing, by their kind."""
    layers = read_json_object(manifest).get("layers") or []
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise damaged(manifest, "its layers are not a list of objects")
    blobs: dict[str, Path] = {}
    for layer in layers:
        kind = _MEDIA_TYPES.get(str(layer.get("mediaType")))
        if kind is None:
            continue
        digest = _DIGEST.fullmatch(str(layer.get("digest")))
        if digest is None:
            raise damaged(manifest, f"its {kind} has no digest")
        blobs.setdefault(kind, manifest.parents[4] / "blobs" / f"sha256-{digest[1]}")
    return blobs


def _blobs_of_model(source: ModelSource) -> dict[str, Path]:
    """Several models may share one weights file. The name decides; without a match, they must all agree."""
    if source.path.parent.name != "blobs":
        return {}
    name, candidates = source.name.removeprefix("ollama:"), []
    manifests = source.path.parent.parent.glob("manifests/*/*/*/*")  # registry/namespace/model/tag
    for manifest in sorted(manifests, key=lambda path: path.parts[-3] != "library"):
        try:
            blobs = manifest_blobs(manifest)
        except ChatuiError:  # It may be another model's.
            continue
        if blobs.get("model") != source.path:
            continue
        full_name = "/".join(manifest.parts[-4:-1]) + f":{manifest.name}"
        if f"/{full_name}".endswith((f"/{name}", f"/{name}:latest")):
            return blobs
        candidates.append(blobs)
    if candidates and all(blobs == candidates[0] for blobs in candidates):
        return candidates[0]
    return {}
