from fastapi import FastAPI

from api.e2b import data


def install(app: FastAPI) -> None:
    data.install(app)
