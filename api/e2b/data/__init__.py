"""What E2B's clients send to a sandbox: envd's protocol, the code interpreter's, and traffic to any other port."""

from fastapi import FastAPI

from api.e2b.data.routing import SandboxTraffic


def install(app: FastAPI) -> None:
    """Call it after any other middleware is added, so that it comes first."""
    app.add_middleware(SandboxTraffic, service=app.state.service, keys=app.state.keys)
