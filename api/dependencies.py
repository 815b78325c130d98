"""What the routes of every API are given.

A route takes its ids and its project from here, and so reaches only what its caller may. An id outside the caller's
scope gets the same error as one that does not exist.
"""

from importlib.metadata import version
from typing import Annotated

from fastapi import Depends
from fastapi.requests import HTTPConnection

from api.middleware.keys import Access
from treesearch.builds.manager import TemplateManager
from treesearch.errors import Forbidden
from treesearch.service import Service

VERSION = version("treesearch")


async def _service(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


async def _caller(connection: HTTPConnection) -> Access:
    access: Access = connection.state.access
    return access


async def _project(connection: HTTPConnection) -> str:
    if (scope := (await _caller(connection)).scope).limited:
        raise Forbidden(f"this link opens only one {'tree' if scope.tree else 'run'}; sign in with a key to do more")
    return scope.project


async def _node(connection: HTTPConnection, id: str) -> str:
    connection.app.state.service.projects.require_node(connection.state.access.scope, id)
    return id


TheService = Annotated[Service, Depends(_service)]
Caller = Annotated[Access, Depends(_caller)]
Project = Annotated[str, Depends(_project)]
"""The caller's, for a route that lists or makes things. A link that is limited to a tree or a run is refused."""
NodeId = Annotated[str, Depends(_node)]


async def _tree(service: TheService, caller: Caller, id: str) -> str:
    return await service.projects.resolve_tree(caller.scope, id)


async def _sandbox(service: TheService, caller: Caller, _: Project, id: str) -> str:
    if caller.read_only:
        id = next((row.id for row in service.sandboxes.of_project(caller.scope.project) if row.read_only_id == id), id)
    service.projects.require_sandbox(caller.scope, id)
    return id


async def _templates(service: TheService, project: Project) -> TemplateManager:
    return service.templates[project]


TreeId = Annotated[str, Depends(_tree)]
"""The path may have a name in its place."""
SandboxId = Annotated[str, Depends(_sandbox)]
TheTemplates = Annotated[TemplateManager, Depends(_templates)]


async def _server_wide(caller: Caller) -> None:
    caller.require_server_wide()


SERVER_WIDE = [Depends(_server_wide)]
"""The `dependencies` of a route that belongs to no project."""
