"""The routes."""

import time
from functools import partial
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from precast.runtime.errors import RequestError
from precast.server.errors import ApiError, json_response
from precast.server.http.access import Access, Guard
from precast.server.http.endpoint import Endpoint, Service, Translate
from precast.server.http.queue import RequestQueue, shutting_down
from precast.server.metrics import Metrics, Monitor
from precast.server.protocols import anthropic, chat, completions, embeddings, infill, responses, tokens
from precast.server.protocols.fields import Document
from precast.server.served import EngineClient, Remote, ServedModel
from precast.server.workers import Workers

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _no_generation(data: bytes, model: ServedModel) -> Document:
    raise RequestError(f"{model.name} is an encoder, and generates no text. Use /v1/embeddings.", "model")


def _no_embeddings(data: bytes, model: ServedModel) -> Document:
    raise RequestError(f"{model.name} generates text, and gives no embeddings. Serve an ONNX encoder.", "model")


_GENERATING_ROUTES: dict[str, Translate] = {
    "/v1/chat/completions": chat.create,
    "/v1/completions": completions.create,
    "/v1/responses": responses.create,
    "/v1/responses/input_tokens": responses.input_tokens,
    "/v1/messages": anthropic.create,
    "/v1/messages/count_tokens": anthropic.count_tokens,
    "/infill": infill.create,
    "/apply-template": chat.apply_template,
}
_POST_ROUTES: dict[str, Translate] = {
    **_GENERATING_ROUTES,
    "/v1/embeddings": embeddings.create,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def create_app(engine: EngineClient, model: ServedModel, queue: RequestQueue, access: Access) -> Starlette:
    service = Service(engine, model, queue, Workers())
    metrics, card = Metrics(engine), _model_card(model)
    posts = _POST_ROUTES | ({} if model.generates else dict.fromkeys(_GENERATING_ROUTES, _no_generation))
    if not model.embeds:
        posts["/v1/embeddings"] = _no_embeddings

    async def health(request: Request) -> Response:
        service.require_health()
        if queue.draining:
            raise shutting_down()
        if engine.stalled or service.workers.stalled:
            raise ApiError(503, "The server is stuck on earlier work. Restart it if this lasts.", code="stalled")
        if isinstance(engine, Remote) and not await engine.poll():
            raise ApiError(503, "No replica is running. Requests wait for Ray to start one.", code="no_replica")
        return json_response({"status": "ok"})

    async def list_models(request: Request) -> Response:
        page = {"has_more": False, "first_id": model.name, "last_id": model.name}
        return json_response({"object": "list", "data": [card], **page})

    async def get_model(request: Request) -> Response:
        if request.path_params["name"] != model.name:
            raise ApiError(404, f"This server has one model, {model.name!r}.", code="model_not_found")
        return json_response(card)

    async def describe_tokenizer(request: Request) -> Response:
        return json_response(tokens.tokenizer_info(model))

    async def report(request: Request) -> Response:
        if isinstance(engine, Remote):
            await engine.poll()
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    routes = [
        *(Route(path, partial(Endpoint, service, translate), methods=["POST"]) for path, translate in posts.items()),
        Route("/health", health),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", get_model),
        Route("/tokenizer_info", describe_tokenizer),
        Route("/metrics", report),
        *(_page_route(path, *file) for path, file in _PAGE_FILES.items()),
    ]
    middleware = [Middleware(Monitor, metrics, {route.path for route in routes})]
    if access.origins:
        # Ahead of the guard: a browser's preflight carries no key, and a page must be able to read a refusal.
        options = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"], "expose_headers": ["Retry-After"]}
        middleware.append(Middleware(CORSMiddleware, access.origins, allow_private_network=True, **options))  # type: ignore[arg-type]
    middleware.append(Middleware(Guard, access, {"/health", *_PAGE_FILES}))
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers={HTTPException: _refuse, ApiError: _refuse}
    )


def _model_card(model: ServedModel) -> Document:
    """Describe the model with OpenAI's fields and Anthropic's, since both ask at one route."""
    now = time.time()
    return {
        "id": model.name,
        "object": "model",
        "created": int(now),
        "owned_by": "precast",
        "max_model_len": model.context,
        "type": "model",
        "display_name": model.name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now)),
        "lifecycle": "active",
        "max_input_tokens": model.context,
    }


def _page_route(path: str, name: str, media_type: str) -> Route:
    content = files("precast.server").joinpath("page", name).read_bytes()

    async def send_file(request: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return Route(path, send_file)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        path = request.scope["path"]
        message = f"There is no route {request.method} {path[:100]}."
        if f"/v1{path}" in (*_POST_ROUTES, "/v1/models"):
            message += " End the client's base URL with /v1."
        elif path.startswith("/v1/v1/"):
            message += " This client adds /v1 itself: leave it out of the base URL."
        error = ApiError(error.status_code, message, headers=error.headers)
    return ApiError.of(error).response(request.scope)
