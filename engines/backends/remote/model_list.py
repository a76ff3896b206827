"""The models that a server offers. Its last response is cached, so that a list of models never waits for it."""

import re
from collections.abc import Callable
from typing import TypeVar

import msgspec

from chatui.engines.backends.remote import errors
from chatui.engines.backends.remote.endpoints import Endpoint
from chatui.engines.backends.remote.json_fields import count, field
from chatui.engines.core.disk_cache import DiskCache, digest

T = TypeVar("T")
VERSION = 1
LIST_TIMEOUT_S = 10.0


class ServedModel(msgspec.Struct, frozen=True):
    """`context` is 0 where the server does not tell. `server` is its kind, such as "vllm"."""

    id: str
    context: int = 0
    server: str = ""


def ask_for_models(
    endpoint: Endpoint, cache_dir: str | None = None, check: Callable[[], None] = lambda: None
) -> list[ServedModel]:
    """`check` is called while waiting, and may raise to give up."""
    from chatui.engines.backends.remote.http import get_json

    listing = get_json(endpoint, "/models", min(LIST_TIMEOUT_S, endpoint.timeout), check)
    entries = listing.get("data", listing.get("models", "")) if isinstance(listing, dict) else listing
    if not isinstance(entries, list | None):
        raise errors.malformed(endpoint, str(listing))
    models = []
    for entry in entries or ():
        if name := entry if isinstance(entry, str) else field(entry, "id", str) or field(entry, "name", str):
            server = _server_kind(name, field(entry, "owned_by", str))
            models.append(ServedModel(name.encode(errors="replace").decode(), _context(entry, server), server))
    _save(endpoint.url, models, cache_dir)
    return models


def last_known_models(endpoint: Endpoint, cache_dir: str | None = None) -> list[ServedModel] | None:
    return _read(endpoint.url, list[ServedModel], cache_dir)


def read_opens_in_reasoning(key: str, cache_dir: str | None) -> bool | None:
    """Whether a served model's replies begin inside a reasoning block, if an earlier one showed that."""
    return _read(key, bool, cache_dir)


def save_opens_in_reasoning(key: str, value: bool, cache_dir: str | None) -> None:
    _save(key, value, cache_dir)


def _server_kind(name: str, owner: str) -> str:
    """Ollama gives a model's namespace as its owner, and LM Studio a placeholder."""
    is_in_namespace = re.fullmatch(rf"(.*/)?{re.escape(owner)}/[^/]+:[^/]+", name)
    if owner == "library" or is_in_namespace:
        return "ollama"
    return "lmstudio" if owner == "organization_owner" else owner.encode(errors="replace").decode()


def _context(entry: object, server: str) -> int:
    running = count(entry, "max_model_len") or count(field(entry, "meta", dict), "n_ctx")
    if running or server == "llamacpp":  # As a router, its `context_length` is the one that the model was trained for.
        return running
    return count(entry, "context_length") or count(entry, "context_window")


def _read(key: str, kind: type[T], cache_dir: str | None) -> T | None:
    try:
        return msgspec.json.decode(DiskCache.named("servers", cache_dir).read(_entry_name(key)) or b"", type=kind)
    except ValueError:
        return None


def _save(key: str, value: object, cache_dir: str | None) -> None:
    DiskCache.named("servers", cache_dir).write(_entry_name(key), msgspec.json.encode(value))


def _entry_name(key: str) -> str:
    return f"{digest(key)}.v{VERSION}.json"
