"""A server's errors, as messages for the user. None of these messages, and no error's cause, holds a key."""

import json
import os
import re
import ssl

from chatui.engines.backends.remote.endpoints import Endpoint
from chatui.engines.core.errors import ChatuiError, summary

_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|exceed_context|max_model_len|maximum model length|(prompt|input) is too long",
    re.IGNORECASE,
)
# As llama.cpp, vLLM, SGLang, OpenAI, LM Studio and Anthropic word them.
_CONTEXT = re.compile(r'(?:"n_ctx": ?|context length (?:is |of (?:only )?|\()|model length of |tokens > )(\d{2,9})')
_PROMPT = (
    re.compile(r'"n_prompt_tokens": ?(\d{1,9})'),
    re.compile(r"(\d{1,9})(?: tokens)? (?:in the messages|input tokens|from the input|> )"),
    re.compile(r"(?:resulted in |input \(|prompt \(length |keep the first )(\d{1,9})"),
)
_QUOTED_CHARACTERS = 300


class Unreachable(ChatuiError):
    pass


class Malformed(ChatuiError):
    pass


class Refused(ChatuiError):
    """The server answered with an error, perhaps over a part of the request. `body` is its whole response."""

    def __init__(self, text: str, body: str, status: int) -> None:
        super().__init__(text)
        self.body, self.status = body, status


class TooLong(Refused):
    """`context` and `prompt_tokens` are the server's own figures; 0 where it gives none."""

    def __init__(self, text: str, body: str, status: int) -> None:
        super().__init__(text, body, status)
        self.context = int(found[1]) if (found := _CONTEXT.search(body)) else 0
        self.prompt_tokens = next((int(found[1]) for pattern in _PROMPT if (found := pattern.search(body))), 0)


def refusal(endpoint: Endpoint, status: int, body: str, retry_after: str = "") -> ChatuiError:
    host, detail = endpoint.host, _quoted(body, endpoint)
    if status == 429:
        wait = f"in {retry_after} s" if re.fullmatch(r"\d{1,6}", retry_after) else "in a while"
        return ChatuiError(f"{host} is busy or your quota is used up (HTTP 429{detail}). Try again {wait}.")
    if status in (401, 403) and endpoint.key_env:  # Their text is not quoted: servers repeat a part of the key in it.
        text = f"{host} refused the key in {endpoint.key_env} (HTTP {status}). Check that variable."
    elif status in (401, 403):
        text = (
            f"{host} wants a key (HTTP {status}). Put it in an environment variable, and name that variable when "
            "you add the server in the model picker, or as the endpoint's key_env in the config file."
        )
    elif status == 404:
        text = (
            f"{endpoint.url} has no such model or path (HTTP 404{detail}). Check the name after #, and that the "
            "address ends as the server's API does, usually in /v1."
        )
    elif status == 413 or _TOO_LONG.search(body):
        text = f"The message is too long for the model on {host} (HTTP {status}{detail}). Shorten it."
        return TooLong(text, body, status)
    elif 300 <= status < 400:
        text = f"{host} redirects elsewhere (HTTP {status}). Give the address that it leads to."
    elif status in (400, 422):
        text = f"{host} refused the request (HTTP {status}{detail}). Check the settings."
    else:
        text = f"{host} failed (HTTP {status}{detail}). Try again, or look at the server's log."
    return Refused(text, body, status)


def reported(endpoint: Endpoint, chunk: str) -> ChatuiError:
    """An error that a server sends inside a stream."""
    if _TOO_LONG.search(chunk):
        return refusal(endpoint, 400, chunk)
    return Refused(f"{endpoint.host} broke off with an error{_quoted(chunk, endpoint)}. Try again.", chunk, 200)


def unreachable(endpoint: Endpoint, error: BaseException) -> ChatuiError:
    chain = [error]
    while (beneath := chain[-1].__cause__ or chain[-1].__context__) and beneath not in chain:
        chain.append(beneath)
    if any(isinstance(link, ssl.SSLCertVerificationError) for link in chain):
        advice = "If you trust its authority, name that certificate's file in SSL_CERT_FILE."
    elif any(isinstance(link, ssl.SSLError) for link in chain):
        advice = "Check whether the address should start with http://."
    elif endpoint.proxy:
        advice = "Check the address, and the proxy in HTTPS_PROXY or ALL_PROXY."
    else:
        advice = "Check the address, and that the server is running."
    root = chain[-1]
    cause = os.strerror(root.errno) if isinstance(root, ConnectionError) and root.errno else summary(error)
    return Unreachable(f"Cannot reach {endpoint.host}{_quoted(cause, endpoint)}. {advice}")


def timed_out(endpoint: Endpoint, seconds: float) -> ChatuiError:
    return ChatuiError(
        f"{endpoint.host} sent nothing for {seconds:g} s. Try again, or raise the endpoint's timeout in the config."
    )


def dropped(endpoint: Endpoint) -> ChatuiError:
    return ChatuiError(f"The connection to {endpoint.host} dropped before the reply ended. Try again.")


def malformed(endpoint: Endpoint, text: str) -> ChatuiError:
    return Malformed(
        f"{endpoint.host} sent something that is not OpenAI's format{_quoted(text, endpoint)[:80]}. "
        "Check that the address is that of its API, which usually ends in /v1."
    )


def _quoted(body: str, endpoint: Endpoint) -> str:
    try:
        detail = json.loads(body)
    except (ValueError, RecursionError):
        detail = body
    for field in ("error", "detail", "message"):
        detail = detail.get(field, detail) if isinstance(detail, dict) else detail
    text = str(detail).replace(key, "[key]") if (key := endpoint.key()) else str(detail)
    text = " ".join(text.split()).rstrip(".")[:_QUOTED_CHARACTERS]
    return f": {text}" if text else ""
