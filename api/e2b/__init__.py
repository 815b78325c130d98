"""E2B's API: its control routes here, and in `data` what its clients send to a sandbox."""

from fastapi import FastAPI

from api.e2b import data, sandboxes


def install(app: FastAPI) -> None:
    app.include_router(sandboxes.router)
    data.install(app)
