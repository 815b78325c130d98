"""Routes on projects and their keys."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from pydantic import BaseModel

from api.dependencies import Caller, Project, TheService
from api.middleware.body import JsonRoute
from treesearch.errors import Forbidden
from treesearch.models.projects import KeyRecord, NewKey, NewProject, ProjectRecord, Quotas

router = APIRouter(route_class=JsonRoute, prefix="/projects", tags=["projects"])


class Projects(BaseModel):
    projects: list[ProjectRecord]


class ProjectKeys(BaseModel):
    keys: list[KeyRecord]


async def _require_administrator(caller: Caller) -> None:
    if not caller.administers:
        raise Forbidden("only the server's own key administers projects; it is `api-key` in its data directory")


_ADMINISTRATOR = [Depends(_require_administrator)]


@router.get("")
async def list_projects(service: TheService, caller: Caller, project: Project) -> Projects:
    """By name. Any key but the server's own sees only its own project."""
    return Projects(projects=service.projects.all() if caller.administers else [service.projects.get(project)])


@router.post("", dependencies=_ADMINISTRATOR)
async def create_project(service: TheService, body: NewProject) -> ProjectRecord:
    """It has no key until one is made for it."""
    return await service.projects.create(body)


@router.patch("/{name}", dependencies=_ADMINISTRATOR)
async def update_project(service: TheService, name: str, body: Quotas) -> ProjectRecord:
    """Only the quotas that are sent change. Null lifts one."""
    return await service.projects.update(name, body)


@router.delete("/{name}", status_code=204, dependencies=_ADMINISTRATOR)
async def delete_project(
    request: Request,
    service: TheService,
    name: str,
    force: Annotated[bool, Query(description="Delete all that it holds too.")] = False,
) -> None:
    """Its keys end. Unless forced, it must hold no tree or template."""
    await service.projects.delete(name, force)
    request.app.state.e2b_builds.pop(name, None)


@router.get("/{name}/keys", dependencies=_ADMINISTRATOR)
async def list_keys(service: TheService, name: str) -> ProjectKeys:
    """Oldest first, without the keys themselves."""
    return ProjectKeys(keys=service.projects.keys(name))


@router.post("/{name}/keys", dependencies=_ADMINISTRATOR)
async def create_key(service: TheService, name: str, body: NewKey) -> KeyRecord:
    """Only this reply has the key itself."""
    return await service.projects.create_key(name, body)


@router.delete("/{name}/keys/{id}", status_code=204, dependencies=_ADMINISTRATOR)
async def revoke_key(service: TheService, name: str, id: str) -> None:
    """It ends at once, and so do its requests, and the links and sign-ins that were made with it."""
    await service.projects.revoke_key(name, id)
