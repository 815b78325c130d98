"""The native API, under /v1."""

from fastapi import APIRouter

from api.rest import batches, nodes, processes, projects, replication, sandboxes, server, templates, trees
from api.rest.common import Failure

router = APIRouter(prefix="/v1", responses={"4XX": {"model": Failure}, "5XX": {"model": Failure}})
for module in (nodes, batches, sandboxes, processes, trees, templates, replication, projects, server):
    router.include_router(module.router)
