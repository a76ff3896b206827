"""Who may use the server: its address, its key, and the hosts and origins that it answers to."""

import hmac
import ipaddress
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from chatui.app.config import SERVER_OPTIONS
from chatui.app.server.errors import ApiError
from chatui.engines.core.errors import ChatuiError


@dataclass(frozen=True)
class Access:
    host: str
    port: int
    key_env: str
    key: str = field(repr=False)
    origins: tuple[str, ...]
    hosts: tuple[str, ...]

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Access":
        values = {key: settings.get(key, option.default) for key, option in SERVER_OPTIONS.items()}
        host, key_env = values["host"].strip("[]"), values["key_env"]
        key = os.environ.get(key_env, "").strip() if key_env else ""
        if key_env and not key:  # It is not quoted, since it may be the key itself.
            raise ChatuiError("The variable that --key-env names is empty or not set. Put the key into it.")
        if not key and not _is_loopback(host):
            raise ChatuiError(
                f"Other machines could reach {host or 'that address'}, so it needs a key. "
                "Put one into an environment variable, and name that with --key-env."
            )
        origins = tuple(map(_origin, values["allow_origin"]))
        hosts = tuple(_host_name(name) for name in values["allow_host"])
        return cls(host, values["port"], key_env, key, origins, hosts)

    @property
    def is_loopback(self) -> bool:
        return _is_loopback(self.host)

    def check_sender(self, headers: Mapping[str, str]) -> None:
        """A web page can reach loopback too: directly with its `Origin`, or by DNS rebinding with its `Host`."""
        if not self._is_own(_host_name(headers.get("host", ""))):
            raise ApiError(403, "host_refused", "This server does not answer to that Host. Add it with --allow-host.")
        if "origin" in headers and headers["origin"] not in self.origins:
            raise ApiError(403, "origin_refused", "That Origin may not use this server. Add it with --allow-origin.")

    def check_key(self, headers: Mapping[str, str]) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if self.key and not any(hmac.compare_digest(one.encode("latin-1"), os.fsencode(self.key)) for one in given):
            message = "The API key is missing or wrong. Send it as a Bearer token, or as x-api-key."
            raise ApiError(401, "invalid_api_key", message)

    def _is_own(self, name: str) -> bool:
        if not name:
            return False
        if _is_loopback(name) or name in (self.host.lower(), *self.hosts):
            return True
        return not self.is_loopback and (_address(name) is not None or name == socket.gethostname().lower())


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _host_name(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _origin(url: str) -> str:
    """As a browser writes it."""
    scheme, _, rest = url.strip().lower().partition("://")
    authority = rest.partition("/")[0]
    if not (scheme and authority) or "*" in authority:
        raise ChatuiError(f"--allow-origin takes one address, such as http://localhost:3000, not {url!r}.")
    return f"{scheme}://{authority.removesuffix({'http': ':80', 'https': ':443'}.get(scheme, ''))}"
