"""Reading a request's body, within the limits."""

import asyncio
from typing import Any

import msgspec
from starlette.requests import Request

from chatui.app.server import limits
from chatui.app.server.errors import ApiError, invalid
from chatui.engines.core.units import size


async def read_body(request: Request) -> bytes:
    message = f"The request is larger than {size(limits.BODY_BYTES)}. Send less, or smaller pictures."
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise ApiError(413, "request_too_large", message)
    body = bytearray()
    try:
        async with asyncio.timeout(limits.SLOW_CLIENT_S):
            async for part in request.stream():
                body += part
                if len(body) > limits.BODY_BYTES:
                    raise ApiError(413, "request_too_large", message)
    except TimeoutError:
        raise ApiError(408, "timeout", f"The request did not arrive within {limits.SLOW_CLIENT_S:g} seconds.") from None
    return bytes(body)


def decode_body(body: bytes) -> dict[str, Any]:
    too_deep = invalid(f"The request is nested more than {limits.NESTING} levels deep. Flatten it.")
    try:
        content = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise invalid(f"The request must be a JSON object in UTF-8 ({error}).") from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [content]
    for _ in range(limits.NESTING):
        children = (child for one in level for child in (one.values() if isinstance(one, dict) else one))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return content
