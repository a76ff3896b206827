"""The models that a server offers. Its last answer is kept, so that a list of models never waits for it."""

import hashlib
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from chatui.engines.files import replacing
from chatui.engines.folders import cache_folder
from chatui.engines.remote import faults
from chatui.engines.remote.endpoints import Endpoint

VERSION = 1
LIST_TIMEOUT_S = 10.0


class ServedModel(msgspec.Struct, frozen=True):
    """`context` is 0 where the server does not tell. `server` is its kind, such as "vllm"."""

    id: str
    context: int = 0
    server: str = ""


class _Meta(msgspec.Struct):
    n_ctx: int | None = None


class _Listed(msgspec.Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None
    context_length: int | None = None
    meta: _Meta | None = None


class _Listing(msgspec.Struct):
    data: list[_Listed] | None


def ask_for_models(
    endpoint: Endpoint, cache_dir: str | None = None, check: Callable[[], None] = lambda: None
) -> list[ServedModel]:
    """`check` is called while waiting, and may raise to give up."""
    from chatui.engines.remote.exchange import exchange

    text, timeout, began = "", min(LIST_TIMEOUT_S, endpoint.timeout), time.monotonic()
    with closing(exchange(endpoint, "/models", timeout=timeout)) as lines:
        for line in lines:
            check()
            text += line or ""
            if time.monotonic() - began > 3 * timeout:
                raise faults.malformed(endpoint, text)
    try:
        listing = msgspec.json.decode(text, type=_Listing, strict=False)
    except (msgspec.DecodeError, RecursionError):
        raise faults.malformed(endpoint, text) from None
    models = [ServedModel(one.id, max(_context(one), 0), one.owned_by or "") for one in listing.data or ()]
    with suppress(OSError), replacing(_record(endpoint, cache_dir)) as file:
        file.write(msgspec.json.encode(models))
    return models


def last_known_models(endpoint: Endpoint, cache_dir: str | None = None) -> list[ServedModel] | None:
    try:
        return msgspec.json.decode(_record(endpoint, cache_dir).read_bytes(), type=list[ServedModel])
    except (OSError, ValueError):
        return None


def _context(model: _Listed) -> int:
    return model.max_model_len or model.context_length or (model.meta.n_ctx if model.meta else 0) or 0


def _record(endpoint: Endpoint, cache_dir: str | None) -> Path:
    digest = hashlib.sha256(endpoint.url.encode()).hexdigest()[:32]
    return cache_folder(cache_dir) / "servers" / f"{digest}.v{VERSION}.json"
