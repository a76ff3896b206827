"""Queries to Ollama's and llama-server's own APIs. They are sent without the key, and a failure is ignored."""

from collections.abc import Callable
from dataclasses import replace
from urllib.parse import urlencode

from chatui.engines.backends.remote.endpoints import Endpoint
from chatui.engines.backends.remote.http import get_json
from chatui.engines.backends.remote.json_fields import count, field
from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.text.earlier_reasoning import reasoning_tag
from chatui.engines.text.template import ChatTemplate

_TIMEOUT_S = 3.0


def ollama_context(endpoint: Endpoint, model: str, is_cancelled: Callable[[], bool]) -> int:
    """0 unless the model is loaded. Ollama never refuses a long chat: it truncates it silently."""
    known, running = (field(_ask(endpoint, f"/api/{path}", is_cancelled), "models", list) for path in ("tags", "ps"))
    # A copy of a model runs under the name that was loaded first.
    digests = [field(entry, "digest", str) for entry in known if field(entry, "name", str) == model]
    own = (entry for entry in running if field(entry, "name", str) == model or field(entry, "digest", str) in digests)
    return count(next(own, None), "context_length")


def llama_server_inline_tag(endpoint: Endpoint, model: str, is_cancelled: Callable[[], bool]) -> str | None:
    """The tag in which to send earlier reasoning, if the server's template reads no field for it."""
    source = field(_ask(endpoint, f"/props?{urlencode({'model': model})}", is_cancelled), "chat_template", str)
    try:
        template = ChatTemplate(source, "of the server")
    except ChatuiError:
        return None
    return reasoning_tag(template, {}) if template.takes_reasoning_inline else None


def _ask(endpoint: Endpoint, path: str, is_cancelled: Callable[[], bool]) -> object:
    def check() -> None:
        if is_cancelled():
            raise Cancelled

    try:
        return get_json(replace(endpoint, url=endpoint.url.removesuffix("/v1"), key_env=""), path, _TIMEOUT_S, check)
    except (ChatuiError, Cancelled):
        return None
