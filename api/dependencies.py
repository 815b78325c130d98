"""What the routes of every API are given."""

from importlib.metadata import version
from typing import Annotated

from fastapi import Depends
from fastapi.requests import HTTPConnection

from treesearch.service import Service

VERSION = version("treesearch")


async def _service(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]
