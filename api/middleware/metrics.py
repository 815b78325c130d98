"""Prometheus metrics, and the middleware that gives each request an id, a count and a line in the log."""

import re
import secrets
import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.process_collector import ProcessCollector
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.middleware import logs
from treesearch.errors import TreesearchError
from treesearch.models.records import HostStatus, NodeRecord
from treesearch.service import Service

_SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"}
_CALLERS_ID = re.compile(r"[A-Za-z0-9_.-]{1,64}")


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"treesearch_{name}_seconds", meaning, labels, registry=registry, buckets=_SECONDS)

        self.requests = histogram("request", "Until a reply begins.", "method", "route", "status")
        self._phases = histogram("step", "The phases of each expand.", "phase", "start")
        self._stored = Counter("treesearch_stored_bytes", "Stored by expands.", registry=registry)
        self._failures = Counter("treesearch_step_errors", "Expands that made no node.", ["type"], registry=registry)
        self._problems = Gauge("treesearch_degraded", "1 while /health names it.", ["problem"], registry=registry)
        self._gauges = {
            name: Gauge(f"treesearch_{name}", field.description or name, registry=registry)
            for name, field in HostStatus.model_fields.items()
            if name.endswith(("_vms", "_bytes"))
        }

    def step(self, result: NodeRecord | TreesearchError) -> None:
        if isinstance(result, TreesearchError):
            return self._failures.labels(result.type).inc()
        self._stored.inc(result.size.stored)
        for phase in ("restore", "run", "capture"):
            self._phases.labels(phase, result.timings.start).observe(getattr(result.timings, f"{phase}_ms") / 1000)

    def text(self, status: HostStatus, problems: dict[str, str | None]) -> bytes:
        for kind, problem in problems.items():
            self._problems.labels(kind).set(bool(problem))
        for name, gauge in self._gauges.items():
            gauge.set(getattr(status, name))
        return generate_latest(self.registry)


class MetricsMiddleware:
    """It records a route's pattern and never its address, which may hold a signature or a name."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, offered = time.perf_counter(), Headers(scope=scope).get("x-request-id", "")
        logs.request_id.set(request := offered if _CALLERS_ID.fullmatch(offered) else secrets.token_hex(8))

        def record(status: int) -> None:
            seconds, route = time.perf_counter() - began, getattr(scope.get("route"), "path", "other")
            if "route" in scope and scope["path"].startswith("/v1/"):  # FastAPI leaves an outer router's prefix off.
                route = f"/v1{route.removeprefix('/v1')}"
            method = scope["method"] if scope["method"] in _METHODS else "other"
            self._metrics.requests.labels(method, route, status).observe(seconds)
            fields = {"method": method, "route": route, "status": status, "ms": round(seconds * 1000, 1)}
            logs.access.info("request", extra={"fields": fields})

        async def observed(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), (b"x-request-id", request.encode())]
                record(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, observed)
        except Exception:
            record(500)
            raise


def install(app: FastAPI, service: Service) -> None:
    metrics = Metrics()
    service.expander.observers.append(metrics.step)
    app.add_middleware(MetricsMiddleware, metrics=metrics)

    @app.get("/metrics", tags=["server"], response_class=Response)
    async def scrape(request: Request) -> Response:
        """For Prometheus, which sends a key, read-only or not, as its bearer token."""
        bearer = request.headers.get("authorization", "").partition(" ")[2]
        if (access := app.state.keys.identify(request.headers.get("x-api-key") or bearer)).kind == "link":
            app.state.keys.require(None)
        access.require_server_wide()
        return Response(metrics.text(await service.hosts.status(), service.problems()), media_type=CONTENT_TYPE_LATEST)
