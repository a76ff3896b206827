"""The ASGI application: its routes, behind the check of who may use them."""

from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from chatui.app.server.access import Access
from chatui.app.server.dialects.chat import Chat
from chatui.app.server.dialects.completions import Completions
from chatui.app.server.dialects.dialect import Dialect
from chatui.app.server.dialects.messages import Messages
from chatui.app.server.dialects.responses import Responses
from chatui.app.server.errors import ApiError, as_api_error
from chatui.app.server.models import Listed
from chatui.app.server.reply import send_json
from chatui.app.server.service import Endpoint, Service

_DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
_WITHOUT_KEY = ("/health", "/")


def application(service: Service, access: Access) -> ASGIApp:
    router = Router(_routes(service), redirect_slashes=False)

    async def with_key(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in _WITHOUT_KEY:
                access.check_key(Headers(scope=scope))
            await router(scope | {"app": router}, receive, send)  # type: ignore[operator]
        except HTTPException as error:
            message = f"{error.detail}. The routes are GET /v1/models and /health, and POST {', '.join(_DIALECTS)}."
            await _send_error(scope, send, ApiError(error.status_code, "no_such_route", message))
        except Exception as error:
            await _send_error(scope, send, as_api_error(error))

    with_cors = CORSMiddleware(
        with_key,
        allow_origins=access.origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=("retry-after",),
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            access.check_sender(Headers(scope=scope))
        except ApiError as error:
            await _send_error(scope, send, error)
        else:
            await with_cors(scope, receive, send)

    return guarded


def _routes(service: Service) -> list[Route]:
    async def health(request: Request) -> JSONResponse:
        return JSONResponse({"status": "ok"})

    async def models(request: Request) -> JSONResponse:
        data = [_described(model) for model in await service.models.listed()]
        ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
        return JSONResponse({"object": "list", "data": data, "has_more": False, **ends})

    async def model(request: Request) -> JSONResponse:
        name = await service.models.find(request.path_params["name"])
        return JSONResponse(next(_described(one) for one in await service.models.listed() if one.name == name))

    def post(path: str, kind: type[Dialect], counts_only: bool = False) -> Route:
        return Route(path, Endpoint(partial(service.answer, kind, counts_only)), methods=["POST"])

    return [
        *(post(path, kind) for path, kind in _DIALECTS.items()),
        post("/v1/messages/count_tokens", Messages, counts_only=True),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        *(Route(path, health) for path in _WITHOUT_KEY),
    ]


def _described(model: Listed) -> dict[str, Any]:
    """With the fields of both OpenAI and Anthropic."""
    return {
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "chatui",
        "type": "model",
        "display_name": model.name,
        "created_at": "1970-01-01T00:00:00Z",
    } | ({"max_model_len": model.context} if model.context else {})


async def _send_error(scope: Scope, send: Send, error: ApiError) -> None:
    is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
    await send_json(send, error.status, error.for_anthropic() if is_anthropic else error.for_openai(), error.headers)
