"""What a server's faults mean to the user. None of these messages, and no error's cause, holds a key."""

import json
import re
import ssl

from chatui.engines.errors import ChatuiError, summary
from chatui.engines.remote.endpoints import Endpoint

_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|exceed_context|max_model_len|maximum model length|(prompt|input) is too long",
    re.IGNORECASE,
)
_QUOTED_CHARACTERS = 300


class NotFound(ChatuiError):
    pass


class Refused(ChatuiError):
    """The server found fault with the request itself. `said` is its whole answer."""

    def __init__(self, text: str, said: str) -> None:
        super().__init__(text)
        self.said = said


def refusal(endpoint: Endpoint, status: int, body: str, retry_after: str = "") -> ChatuiError:
    host, said = endpoint.host, _quoted(body, endpoint)
    if status in (401, 403):  # Their text is not quoted, as servers repeat a part of the key in it.
        if endpoint.key_env:
            return ChatuiError(f"{host} refused the key in {endpoint.key_env} (HTTP {status}). Check that variable.")
        return ChatuiError(
            f"{host} wants a key (HTTP {status}). Put it in an environment variable, and name that variable when "
            "you add the server in the model picker, or as the endpoint's key_env in the config file."
        )
    if status == 404:
        return NotFound(
            f"{endpoint.url} has no such model or path (HTTP 404{said}). Check the name after #, and that the "
            "address ends as the server's API does, usually in /v1."
        )
    if status == 429:
        wait = f"in {retry_after} s" if re.fullmatch(r"\d{1,6}", retry_after) else "in a while"
        return ChatuiError(f"{host} is busy or your quota is used up (HTTP 429{said}). Try again {wait}.")
    if status == 413 or _TOO_LONG.search(body):
        return ChatuiError(
            f"The chat is too long for the model on {host} (HTTP {status}{said}). Shorten the message, lower the "
            "token limit, or set a smaller context so that old turns are left out."
        )
    if 300 <= status < 400:
        return ChatuiError(f"{host} redirects elsewhere (HTTP {status}). Give the address that it leads to.")
    if status in (400, 422):
        return Refused(f"{host} refused the request (HTTP {status}{said}). Check the settings.", body)
    return ChatuiError(f"{host} failed (HTTP {status}{said}). Try again, or look at the server's log.")


def reported(endpoint: Endpoint, chunk: str) -> ChatuiError:
    """An error that a server sends inside a stream."""
    if _TOO_LONG.search(chunk):
        return refusal(endpoint, 400, chunk)
    return ChatuiError(f"{endpoint.host} broke off with an error{_quoted(chunk, endpoint)}. Try again.")


def unreachable(endpoint: Endpoint, error: Exception) -> ChatuiError:
    if isinstance(error, ssl.SSLCertVerificationError):
        advice = "If you trust its authority, name that certificate's file in SSL_CERT_FILE."
    elif isinstance(error, ssl.SSLError):
        advice = "Check whether the address should start with http://."
    else:
        advice = "Check the address, and that the server is running."
    cause = getattr(error, "strerror", None) or summary(error)
    return ChatuiError(f"Cannot reach {endpoint.host}{_quoted(cause, endpoint)}. {advice}")


def timed_out(endpoint: Endpoint, seconds: float) -> ChatuiError:
    return ChatuiError(
        f"{endpoint.host} sent nothing for {seconds:g} s. Try again, or raise the endpoint's timeout in the config."
    )


def dropped(endpoint: Endpoint) -> ChatuiError:
    return ChatuiError(f"The connection to {endpoint.host} dropped before the reply ended. Try again.")


def malformed(endpoint: Endpoint, text: str) -> ChatuiError:
    return ChatuiError(
        f"{endpoint.host} sent something that is not OpenAI's format{_quoted(text, endpoint)[:80]}. "
        "Check that the address is that of its API, which usually ends in /v1."
    )


def _quoted(body: str, endpoint: Endpoint) -> str:
    try:
        said = json.loads(body)
    except (ValueError, RecursionError):
        said = body
    for field in ("error", "detail", "message"):
        said = said.get(field, said) if isinstance(said, dict) else said
    text = str(said).replace(key, "[key]") if (key := endpoint.key()) else str(said)
    text = " ".join(text.split()).rstrip(".")[:_QUOTED_CHARACTERS]
    return f": {text}" if text else ""
