"""What Ollama keeps beside a model's GGUF file: a system prompt and parameters."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from chatui.engines.core.contract import ModelSource
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object, read_text

_MEDIA_TYPE = "application/vnd.ollama.image."
_SAMPLING = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty")}
_SAMPLING |= {"repeat_penalty": "repetition_penalty", "num_predict": "max_new_tokens"}


@dataclass(frozen=True)
class Preset:
    system: str = ""
    sampling: dict[str, Any] = field(default_factory=dict)
    """By the names of generation_config.json."""
    stops: tuple[str, ...] = ()
    context: int | None = None


def read_preset(source: ModelSource) -> Preset:
    """Empty unless the source is one of Ollama's blobs, and it is clear which of its models is meant."""
    blobs = _blobs_of_model(source)
    if "adapter" in blobs:
        raise ChatuiError(f"Ollama's {source.name} has an adapter, which chatui does not apply. Choose its base model.")
    values = read_json_object(blobs["params"]) if "params" in blobs else {}
    stops, context = values.get("stop"), values.get("num_ctx")
    return Preset(
        system=read_text(blobs["system"]).strip() if "system" in blobs else "",
        sampling={name: values[key] for key, name in _SAMPLING.items() if key in values},
        stops=tuple(stop for stop in (stops if isinstance(stops, list) else [stops]) if stop and isinstance(stop, str)),
        context=context if type(context) is int and context >= 16 else None,
    )


def _blobs_of_model(source: ModelSource) -> dict[str, Path]:
    folder, found = source.path.parent, []
    if folder.name != "blobs":
        return {}
    for manifest in sorted(folder.parent.glob("manifests/*/*/*/*"), key=lambda path: path.parts[-3] != "library"):
        with suppress(ChatuiError, TypeError, KeyError):  # It may be another model's.
            blobs = {
                str(layer["mediaType"]).removeprefix(_MEDIA_TYPE): folder
                / Path(str(layer["digest"]).replace(":", "-")).name
                for layer in read_json_object(manifest)["layers"]
            }
            if blobs["model"] == source.path:
                full_name = "/".join(manifest.parts[-4:-1]) + f":{manifest.name}"
                name = source.name.removeprefix("ollama:")
                if f"/{full_name}".endswith((f"/{name}", f"/{name}:latest")):
                    return blobs
                found.append(blobs)
    return found[0] if found and all(blobs == found[0] for blobs in found) else {}
