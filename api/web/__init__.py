"""The lineage browser: its files, and the routes that only it needs."""

from fastapi import FastAPI

from api.web import files, routes, tokens


def install(app: FastAPI) -> None:
    for module in (files, routes, tokens):
        app.include_router(module.router)
