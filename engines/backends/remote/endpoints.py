"""Servers' addresses, and what the config file says about each."""

import os
import re
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

import msgspec

from chatui.engines.core.config_file import editing_table, misconfigured, read_table
from chatui.engines.core.errors import ChatuiError
from chatui.engines.sources.hub.names import is_hub_url

DEFAULT_TIMEOUT_S = 120.0
_MIN_TIMEOUT_S, _MAX_TIMEOUT_S = 0.1, 86400
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")
_EXAMPLE = "such as http://localhost:8000/v1"
_ADVICE = {
    "url": 'it needs a line such as url = "http://localhost:8000/v1".',
    "key_env": "key_env takes the name of an environment variable, such as LAB_API_KEY, and not the key.",
    "timeout": f"timeout is in seconds, and must be a number from {_MIN_TIMEOUT_S} to {_MAX_TIMEOUT_S}.",
}


class _EndpointTable(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    key_env: str = ""
    timeout: Annotated[float, msgspec.Meta(ge=_MIN_TIMEOUT_S, le=_MAX_TIMEOUT_S)] = DEFAULT_TIMEOUT_S


@dataclass(frozen=True)
class Endpoint:
    """`key_env` names the environment variable that holds the key. The key itself is never stored."""

    url: str
    name: str = ""
    key_env: str = ""
    timeout: float = DEFAULT_TIMEOUT_S

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def is_loopback(self) -> bool:
        return urlsplit(self.url).hostname in ("localhost", "127.0.0.1", "::1")

    @property
    def proxy(self) -> str | None:
        """Only https goes through a proxy: a tunnel keeps the key and the chat from it."""
        from urllib.request import getproxies, proxy_bypass

        if not self.url.startswith("https:") or self.is_loopback or proxy_bypass(self.host):
            return None
        address = getproxies().get("https") or getproxies().get("all")
        return address if not address or "://" in address else f"http://{address}"

    def key(self) -> str:
        if not self.key_env:
            return ""
        key = os.environ.get(self.key_env, "").strip()
        if not key:
            raise ChatuiError(f"The key for {self.host} should be in {self.key_env}, which is not set. Export it.")
        if not (key.isascii() and key.isprintable()):
            raise ChatuiError(f"{self.key_env} holds a line break or other characters that no key has. Set it again.")
        return key


def is_server_address(name: str) -> bool:
    return name.strip().lower().startswith(("http://", "https://")) and not is_hub_url(name)


def base_url(address: str) -> str:
    """One spelling for each server. No message repeats the address, as a key may have been pasted into it."""
    try:
        parts = urlsplit(address.strip())
        port = parts.port
    except ValueError:
        raise ChatuiError(f"The server's address has a bad host or port. Give one {_EXAMPLE}.") from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ChatuiError(f"A server's address starts with http:// or https://, {_EXAMPLE}.")
    if "@" in parts.netloc or parts.query:
        raise ChatuiError(
            "A server's address is saved with each chat, so it cannot hold a login or a ?query. "
            "Put the key in an environment variable, and name that in the endpoint's key_env."
        )
    if not re.fullmatch(r"[!-~]+", parts.netloc + parts.path):
        raise ChatuiError(f"A server's address cannot hold spaces or accents. Give one {_EXAMPLE}.")
    is_default_port = port == {"http": 80, "https": 443}[parts.scheme]
    host = parts.netloc.lower().removesuffix(f":{port}" if is_default_port else ":")
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/models")
    return f"{parts.scheme}://{host}{path or '/v1'}"


def split_name(name: str) -> tuple[Endpoint, str]:
    """The endpoint and the model of `URL#MODEL`. A configured key is used only for exactly that URL."""
    address, _, model = name.partition("#")
    url = base_url(address)
    return next((one for one in read_endpoints() if one.url == url), Endpoint(url)), model.strip()


def read_endpoints() -> list[Endpoint]:
    endpoints = []
    for name, values in read_table("endpoints").items():
        try:
            endpoints.append(_checked(name, values))
        except ChatuiError as error:
            raise misconfigured(f"[endpoints.{name}]: {error}") from None
    return endpoints


def add_endpoint(address: str, key_env: str = "") -> Endpoint:
    """An endpoint with the same URL gets the new `key_env`."""
    new = _checked("", {"url": address.partition("#")[0], "key_env": key_env})
    known = {one.name: one.url for one in read_endpoints()}
    name = next((name for name, url in known.items() if url == new.url), new.url if new.host in known else new.host)
    with editing_table("endpoints") as table:
        if name not in known:
            table[name] = {"url": new.url}
        if new.key_env:
            table[name]["key_env"] = new.key_env
        else:
            table[name].pop("key_env", None)
    return split_name(new.url)[0]


def remove_endpoint(endpoint: Endpoint) -> None:
    with editing_table("endpoints") as table:
        table.pop(endpoint.name, None)


def _checked(name: str, values: object) -> Endpoint:
    try:
        table = msgspec.convert(values, _EndpointTable)
    except msgspec.ValidationError as error:
        raise ChatuiError(_table_fault(str(error))) from None
    variable = table.key_env.strip().lstrip("$")
    if variable and not _VARIABLE.fullmatch(variable) and variable not in os.environ:
        raise ChatuiError(_ADVICE["key_env"])
    return Endpoint(base_url(table.url), name, variable, table.timeout)


def _table_fault(message: str) -> str:
    """msgspec's message, as advice about the field that it names."""
    if unknown := re.search(r"unknown field `(.*)`", message, re.DOTALL):
        return f"there is no setting {unknown[1]!r}. An endpoint has url, key_env and timeout."
    return next((advice for key, advice in _ADVICE.items() if message.endswith(f"`$.{key}`")), _ADVICE["url"])
