"""The lineage browser: its files, and the routes that only it needs."""

from fastapi import FastAPI

from api.web import tokens


def install(app: FastAPI) -> None:
    app.include_router(tokens.router)
