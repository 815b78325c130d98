"""The web application."""

import asyncio

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from api import e2b, rest
from api.dependencies import VERSION
from api.middleware import errors, metrics
from api.middleware.auth import AuthMiddleware
from api.middleware.cancellation import CancellationMiddleware, OpenRequests
from api.middleware.keys import Keys
from api.web import page, routes, terminal, tokens
from treesearch.service import Service


def create_app(service: Service, keys: Keys) -> FastAPI:
    # Its /docs page shares an origin with the browser's sign-in, so it must load no script from elsewhere.
    app: FastAPI = FastAPIOffline(title="treesearch", version=VERSION, redoc_url=None)
    app.state.service, app.state.keys = service, keys
    app.state.stopping = asyncio.Event()  # Tells streams that would never end to let the server stop.
    app.state.requests = OpenRequests()
    app.add_middleware(CancellationMiddleware, requests=app.state.requests, by_key=service.projects.requests)
    app.add_middleware(AuthMiddleware, keys=keys)
    metrics.install(app, service)
    errors.install(app)
    for module in (rest, page, routes, terminal, tokens):
        app.include_router(module.router)
    e2b.install(app)

    @app.get("/health", tags=["server"])
    async def health() -> dict[str, str]:
        """Answers once trees can be made. Its `status` is `ok`, or `degraded` beside each problem. It needs no key."""
        problems = {kind: problem for kind, problem in service.problems().items() if problem}
        return {"status": "degraded" if problems else "ok"} | problems

    # `AuthMiddleware` checks the key. This only tells the OpenAPI page to ask for it.
    schema = app.openapi

    def openapi() -> dict[str, object]:
        described = schema()
        described["components"]["securitySchemes"] = {"key": {"type": "apiKey", "in": "header", "name": "X-API-Key"}}
        return described | {"security": [{"key": []}]}

    app.openapi = openapi  # type: ignore[method-assign]
    return app
