"""Errors as a client gets them, and their two shapes."""

import logging
import traceback
from typing import Any

from chatui.app.logs import log_path
from chatui.engines.core.errors import ChatuiError, ContextOverflow

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(ChatuiError):
    def __init__(self, status: int, code: str, message: str, retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.retry_after_s = status, code, retry_after_s

    @property
    def headers(self) -> dict[str, str]:
        if self.retry_after_s is not None:
            return {"retry-after": str(self.retry_after_s)}
        return {"x-should-retry": "false"} | ({"www-authenticate": "Bearer"} if self.status == 401 else {})

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


def invalid(message: str) -> ApiError:
    return ApiError(400, "invalid_request", message)


def as_api_error(error: Exception, *, is_ours: bool = False) -> ApiError:
    """`is_ours` if the request was sound, and loading or running the model failed."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextOverflow):  # Agents match this code, or these first words, and then compact.
        advice = "Shorten it, or start the server with a larger --context."
        message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum. {advice}"
        return ApiError(400, "context_length_exceeded", message)
    if isinstance(error, ChatuiError):
        return ApiError(500, "model_failed", str(error)) if is_ours else invalid(str(error))
    # Without the error's own text, which may quote the prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__name__).error("A request failed with %s\n%s", type(error).__name__, frames)
    return ApiError(500, "internal_error", f"Unexpected {type(error).__name__}. The details are in {log_path().name}.")
