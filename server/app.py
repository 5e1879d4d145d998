"""The routes."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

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
from precast.server.http.endpoint import Endpoint, Post, Service, require_health
from precast.server.http.queue import RequestQueue, shutting_down
from precast.server.markdown.route import Renderer
from precast.server.metrics import Metrics, Monitor
from precast.server.protocols import (
    anthropic,
    chat,
    completions,
    embeddings,
    infill,
    ollama,
    ollama_models,
    rerank,
    responses,
    tokens,
)
from precast.server.protocols.fields import Document
from precast.server.registry import Choice, Registry
from precast.server.served import EngineClient, Remote
from precast.server.workers import Workers

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_PAGE_FILES = {
    "/" + file.name.removesuffix("index.html"): file
    for file in Path(__file__).with_name("page").iterdir()
    if file.suffix in _MEDIA_TYPES
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

_POST_ROUTES = {
    "/v1/chat/completions": Post(chat.create, "completion"),
    "/v1/completions": Post(completions.create, "completion"),
    "/v1/responses": Post(responses.create, "completion"),
    "/v1/responses/input_tokens": Post(responses.input_tokens, "completion"),
    "/v1/messages": Post(anthropic.create, "completion"),
    "/v1/messages/count_tokens": Post(anthropic.count_tokens, "completion"),
    "/infill": Post(infill.create, "completion"),
    "/apply-template": Post(chat.apply_template, "completion"),
    "/v1/embeddings": Post(embeddings.create, "embedding"),
    "/v1/rerank": Post(rerank.create, "rerank"),
    "/v2/rerank": Post(rerank.create, "rerank"),
    "/tokenize": Post(tokens.tokenize),
    "/detokenize": Post(tokens.detokenize),
    "/api/chat": Post(ollama.chat, "completion", ollama.read_chat_head),
    "/api/generate": Post(ollama.generate, "completion", ollama.read_generate_head),
    "/api/embed": Post(ollama.embed, "embedding", ollama.read_head),
    "/api/embeddings": Post(ollama.embeddings, "embedding", ollama.read_head),
    "/api/show": Post(read_head=ollama_models.read_show_head),
    "/api/pull": Post(read_head=ollama_models.read_pull_head),
}


def create_app(registry: Registry, queue: RequestQueue, access: Access) -> Starlette:
    service, metrics, created = Service(registry, queue, Workers()), Metrics(registry), int(time.time())
    posts = _POST_ROUTES | {"/markdown": Post(without_model=Renderer(service.workers).answer)}

    def engines() -> list[EngineClient]:
        return [entry.running.engine for entry in registry.entries if entry.running]

    async def health(request: Request) -> Response:
        if registry.lone and registry.lone.error:
            # It is tried again here, since a failing check keeps away the request that would.
            async with registry.use(registry.choose(None)):
                pass
        if registry.lone and registry.lone.running:
            require_health(registry.lone.running.engine)
        if queue.draining:
            raise shutting_down()
        if service.workers.stalled or any(engine.stalled for engine in engines()):
            raise ApiError(503, "The server is stuck on earlier work. Restart it if this lasts.", code="stalled")
        for engine in engines():
            if isinstance(engine, Remote) and not await engine.poll():
                raise ApiError(503, "No replica is running. Requests wait for Ray to start one.", code="no_replica")
        return json_response({"status": "ok"})

    async def list_models(request: Request) -> Response:
        cards = [_describe(choice, created) for choice in registry.choices]
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return json_response({"object": "list", "data": cards, **page})

    async def get_model(request: Request) -> Response:
        return json_response(_describe(registry.find(request.path_params["name"]), created))

    async def describe_tokenizer(request: Request) -> Response:
        async with registry.use(registry.choose(request.query_params.get("model"))) as running:
            return json_response(tokens.tokenizer_info(running.model))

    async def report(request: Request) -> Response:
        for engine in engines():
            if isinstance(engine, Remote):
                await engine.poll()
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    routes = [
        *(Route(path, partial(Endpoint, service, post), methods=["POST"]) for path, post in posts.items()),
        Route("/health", health),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", get_model),
        Route("/tokenizer_info", describe_tokenizer),
        Route("/metrics", report),
        _json_route("/api/tags", partial(ollama_models.tags, registry)),
        _json_route("/api/ps", partial(ollama_models.running, registry)),
        _json_route("/api/version", lambda: {"version": ollama_models.VERSION}),
        *(_page_route(path, file) for path, file in _PAGE_FILES.items()),
    ]
    chatter = {"/markdown", *_PAGE_FILES} - {"/"}
    middleware = [Middleware(Monitor, metrics, {route.path for route in routes}, chatter)]
    if access.origins:
        # Ahead of the guard: a browser's preflight carries no key, and a page must be able to read a refusal.
        options = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"], "expose_headers": ["Retry-After"]}
        middleware.append(Middleware(CORSMiddleware, access.origins, allow_private_network=True, **options))  # type: ignore[arg-type]
    middleware.append(Middleware(Guard, access, {"/health", *_PAGE_FILES}))
    refusals = dict.fromkeys([HTTPException, ApiError, RequestError], _refuse)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=refusals)


def _describe(choice: Choice, created: int) -> Document:
    """Describe a model with OpenAI's fields and Anthropic's, since both ask at one route."""
    entry, card = choice.entry, choice.entry.card
    return {
        "id": choice.name,
        "object": "model",
        "created": created,
        "owned_by": "precast",
        "max_model_len": card.context,
        "type": "model",
        "display_name": choice.name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
        "lifecycle": "active",
        "max_input_tokens": card.context,
        "parent": card.name if choice.adapter else None,
        "state": entry.state,
        "error": entry.error,
        "abilities": card.abilities,
    }


def _json_route(path: str, document: Callable[[], Document]) -> Route:
    async def send_document(request: Request) -> Response:
        return json_response(document())

    return Route(path, send_document)


def _page_route(path: str, file: Path) -> Route:
    content, media_type = file.read_bytes(), _MEDIA_TYPES[file.suffix]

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
        elif path.startswith("/v1/api/"):
            message += " Leave /v1 out of the base URL of Ollama's clients."
        elif path.startswith(("/api/create", "/api/copy", "/api/delete", "/api/push", "/api/blobs/")):
            message += " No client can change this server's models: they are named when `precast serve` starts."
        error = ApiError(error.status_code, message, headers=error.headers)
    return ApiError.of(error).response(request.scope)
