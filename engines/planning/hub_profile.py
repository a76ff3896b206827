"""The profile of a model that is not downloaded, from its config and its list of files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.gguf.files import is_projector
from chatui.engines.formats.gguf.metadata import leading_keys
from chatui.engines.planning import profile_reader, transformers_support
from chatui.engines.planning.profile import ADAPTER_PROFILE, Profile
from chatui.engines.sources.folder import TOKENIZER_OR_CONFIG
from chatui.engines.sources.hub.repos import Repo, read_json, read_start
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
    config: dict[str, Any] = field(default_factory=dict)

    def refusal(self, options: LoadOptions) -> str | None:
        """Why a load with these options would fail, as far as that shows before the download."""
        profile, config = self.profile, self.config
        if options.code or options.engine in ("checkpoint", "mlx"):
            return None
        if profile.reason and (not profile.engine or options.engine == "native"):
            return profile.reason
        if not config:
            return None
        needs_transformers = "transformers" in (profile.engine, options.engine)
        if needs_transformers and (refused := transformers_support.refusal(config, options.trust_remote_code)):
            return f"It {refused}"
        has_base = options.base or config.get("_name_or_path") or config.get("base_model_name_or_path")
        has_tokenizer = any(name in self.repo.files for name in TOKENIZER_OR_CONFIG)
        if not (has_tokenizer or has_base or options.tokenizer):
            return "It has no tokenizer. Name one with --tokenizer, or the original model with --base."
        return None


def inspect_hub_model(repo: Repo, names: list[str], monitor: Monitor) -> HubModel:
    """Of the files that `plan_download` names."""
    suffix = Path(names[-1]).suffix.lower()
    kind = {".gguf": "GGUF", ".safetensors": "safetensors"}.get(suffix, "PyTorch")
    size = sum(repo.files[name] for name in names)
    names = [name for name in names if not is_projector(name)]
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
        config, origin = read_json(repo.id, "config.json", monitor), Path(repo.id, "config.json")
        profile = profile_reader.from_config(config, origin, weights, kind == "safetensors", repo.parameters)
        return HubModel(repo, size, kind, replace(profile, has_template=_has_template(repo, monitor)), config=config)
    except ChatuiError as error:
        return HubModel(repo, size, kind, Profile(parameters=repo.parameters), str(error))


def _has_template(repo: Repo, monitor: Monitor) -> bool:
    for name in TEMPLATE_FILES:
        if name not in repo.files:
            continue
        if not name.endswith(".json") or b'"chat_template"' in read_start(repo.id, name, _JSON_BYTES, monitor):
            return True
    return False
