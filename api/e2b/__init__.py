"""E2B's API: its control routes here, and in `dataplane` what its clients send to a sandbox."""

from fastapi import FastAPI

from api.e2b import builds, dataplane, nodes, sandboxes, templates


def install(app: FastAPI) -> None:
    app.state.e2b_builds = builds.BuildRegistry()
    for router in (sandboxes.router, builds.router, builds.keyless, templates.router, nodes.router):
        app.include_router(router)
    dataplane.install(app)
