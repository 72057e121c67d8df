"""The routes."""

import base64
import hashlib
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from mmdecode.server.errors import ApiError
from mmdecode.server.gate import Gate
from mmdecode.server.service import Service

_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def build_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.add_middleware(Gate, service=service)
    page, started = _page(), int(time.time())

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        return ApiError(error.status_code, f"There is no {request.method} {request.url.path:.80} here.").response()

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        if service.chats is None:
            raise ApiError(400, "This model only draws. Use /v1/images/generations.", "model")
        completion = await service.chats.complete(await request.body(), request.state.holdings)
        if completion.streams:
            return StreamingResponse(completion.events(), headers=_UNBUFFERED, media_type="text/event-stream")
        return JSONResponse(await completion.whole())

    @app.post("/v1/images/generations")
    async def images(request: Request) -> Response:
        if service.pictures is None:
            raise ApiError(400, "This model cannot draw. Use /v1/chat/completions.", "model")
        return JSONResponse(await service.pictures.generate(await request.body(), request.state.holdings))

    def card(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "mmdecode"}

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [*map(card, service.policy.model_names)]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.policy.check_model(name)
        return JSONResponse(card(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.check_health()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _content_security_policy(page)})

    return app


def _page() -> str:
    return files(__package__).joinpath("page.html").read_text(encoding="utf-8")


def _content_security_policy(page: str) -> str:
    """The browser may run the page's own script and nothing else, whatever a model writes."""

    def digest(tag: str) -> str:
        (inside,) = re.findall(f"<{tag}>(.*?)</{tag}>", page, re.DOTALL)
        return f"'sha256-{base64.b64encode(hashlib.sha256(inside.encode()).digest()).decode()}'"

    return (
        f"default-src 'none'; script-src {digest('script')}; style-src {digest('style')}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
