"""What E2B's clients send to a sandbox: envd's protocol, the code interpreter's, and traffic to any other port."""

from fastapi import FastAPI

from api.e2b.dataplane.routing import DataPlaneMiddleware


def install(app: FastAPI) -> None:
    """Call it after any other middleware is added, so that it comes first."""
    state = app.state
    app.add_middleware(DataPlaneMiddleware, service=state.service, keys=state.keys, stopping=state.stopping)
