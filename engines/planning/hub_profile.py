"""The profile of a model that is not downloaded, for a few kilobytes of traffic."""

import json
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import damaged
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.gguf.metadata import leading_keys
from chatui.engines.planning import profile_reader
from chatui.engines.planning.profile import ADAPTER_PROFILE, Profile
from chatui.engines.sources.hub.file_selection import needed_files
from chatui.engines.sources.hub.names import HubName
from chatui.engines.sources.hub.repos import Repo, read_start, with_sizes
from chatui.engines.text.template import TEMPLATE_FILES

_GGUF_KEY_BYTES = 1 << 17
_JSON_BYTES = 1 << 21


@dataclass(frozen=True)
class HubModel:
    """`size` is the bytes to download. `fault` says why the profile is empty."""

    repo: Repo
    size: int
    format: str
    profile: Profile
    fault: str = ""


def inspect_hub_model(model: HubName, repo: Repo, monitor: Monitor) -> HubModel:
    names = needed_files(model, repo.files, with_code=True)
    repo = with_sizes(repo, names, monitor)
    suffix = Path(names[-1]).suffix.lower()
    kind = {".gguf": "GGUF", ".safetensors": "safetensors"}.get(suffix, "PyTorch")
    size = sum(repo.files[name] for name in names)
    weights = sum(repo.files[name] for name in names if name.lower().endswith(suffix))
    if names[-1].startswith("adapter_model"):
        return HubModel(repo, size, "LoRA", ADAPTER_PROFILE)
    if suffix not in (".gguf", ".safetensors", ".bin"):
        return HubModel(repo, size, kind, Profile(engine="checkpoint", reason="It runs only with its own code."))
    try:
        if kind == "GGUF":
            keys = leading_keys(read_start(repo.id, names[0], _GGUF_KEY_BYTES, monitor), Path(names[0]))
            profile = profile_reader.from_gguf_keys(keys, names[0], weights, repo.parameters)
            return HubModel(repo, size, kind, replace(profile, has_template=repo.has_gguf_template))
        profile = _from_config(repo, weights, kind == "safetensors", monitor)
        return HubModel(repo, size, kind, replace(profile, has_template=_has_template(repo, monitor)))
    except ChatuiError as error:
        return HubModel(repo, size, kind, Profile(parameters=repo.parameters), str(error))


def _from_config(repo: Repo, weights: int, in_safetensors: bool, monitor: Monitor) -> Profile:
    origin = Path(repo.id, "config.json")
    try:
        config = dict(json.loads(read_start(repo.id, origin.name, _JSON_BYTES, monitor)))
    except (ValueError, TypeError, RecursionError):
        raise damaged(origin, "it is not a JSON object") from None
    return profile_reader.from_config(config, origin, weights, in_safetensors, repo.parameters)


def _has_template(repo: Repo, monitor: Monitor) -> bool:
    for name in TEMPLATE_FILES:
        if name not in repo.files:
            continue
        if not name.endswith(".json") or b'"chat_template"' in read_start(repo.id, name, _JSON_BYTES, monitor):
            return True
    return False
