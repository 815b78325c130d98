"""E2B's API: its control routes here, and in `dataplane` what its clients send to a sandbox."""

from collections import defaultdict

from fastapi import FastAPI

from api.e2b import builds, hosts, sandboxes, templates
from api.e2b.dataplane.routing import DataPlaneMiddleware


def install(app: FastAPI) -> None:
    """Call it after any other middleware is added, so that the data plane's comes first."""
    app.state.e2b_builds = defaultdict(builds.BuildRegistry)  # By project.
    for router in (sandboxes.router, builds.router, builds.keyless, templates.router, hosts.router):
        app.include_router(router)
    app.add_middleware(DataPlaneMiddleware, service=app.state.service, keys=app.state.keys)
